#pragma once

#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

namespace convene::mesh {

/// One `T` for each peer of the mesh.
template <class T>
class per_peer {
 public:
  explicit per_peer(int size) : all_(static_cast<std::size_t>(size)) {}

  T& operator[](int peer) noexcept { return all_[static_cast<std::size_t>(peer)]; }
  const T& operator[](int peer) const noexcept { return all_[static_cast<std::size_t>(peer)]; }
  int size() const noexcept { return static_cast<int>(all_.size()); }

  auto begin() noexcept { return all_.begin(); }
  auto end() noexcept { return all_.end(); }
  auto begin() const noexcept { return all_.begin(); }
  auto end() const noexcept { return all_.end(); }

 private:
  std::vector<T> all_;
};

/// The members of a context. A *peer* is a number in the mesh; a *rank* is a number in this group.
class group {
 public:
  /// `members` are peers, in rank order, and include `self`.
  group(std::vector<int> members, int self, int mesh_size)
      : peers_(std::move(members)), ranks_(static_cast<std::size_t>(mesh_size), -1) {
    for (int r = 0; r < size(); ++r) ranks_[static_cast<std::size_t>(peer_of(r))] = r;
    rank_ = rank_of(self);
    next_ = peer_of((rank_ + 1) % size());
    previous_ = peer_of((rank_ + size() - 1) % size());
  }

  static group everyone(int self, int mesh_size) {
    std::vector<int> all(static_cast<std::size_t>(mesh_size));
    std::iota(all.begin(), all.end(), 0);
    return {std::move(all), self, mesh_size};
  }

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return static_cast<int>(peers_.size()); }
  int mesh_size() const noexcept { return static_cast<int>(ranks_.size()); }
  const std::vector<int>& peers() const noexcept { return peers_; }

  int peer_of(int rank) const noexcept { return peers_[static_cast<std::size_t>(rank)]; }

  /// Returns -1 for a peer that is not a member.
  int rank_of(int peer) const noexcept { return ranks_[static_cast<std::size_t>(peer)]; }

  /// The peers of the next and the previous rank, in cyclic order.
  int next() const noexcept { return next_; }
  int previous() const noexcept { return previous_; }

 private:
  std::vector<int> peers_;
  std::vector<int> ranks_;
  int rank_ = 0;
  int next_ = 0;
  int previous_ = 0;
};

}  // namespace convene::mesh
