#pragma once

// Intrusive containers. They own nothing, and a member unlinks itself when it is destroyed.

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>

namespace convene::core {

using auto_unlink = boost::intrusive::link_mode<boost::intrusive::auto_unlink>;

/// The base class of a list's members. `Tag` names the list, so that an object can be in several.
template <class Tag>
using hook = boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>, auto_unlink>;

template <class T, class Tag>
using list = boost::intrusive::list<T, boost::intrusive::base_hook<hook<Tag>>,
                                    boost::intrusive::constant_time_size<false>>;

template <class Tag>
void unlink(hook<Tag>& member) noexcept {
  member.unlink();
}

template <class Tag>
bool is_linked(const hook<Tag>& member) noexcept {
  return member.is_linked();
}

/// A list that can be swept (visited) a few members at a time, while members are added and removed.
template <class T, class Tag>
class sweep_list {
 public:
  bool empty() const noexcept { return visited_.empty() && unvisited_.empty(); }
  T& front() noexcept { return visited_.empty() ? unvisited_.front() : visited_.front(); }

  /// A sweep that is in progress will not visit `member`.
  void push_back(T& member) noexcept { visited_.push_back(member); }

  void begin_sweep() noexcept { unvisited_.splice(unvisited_.begin(), visited_); }
  bool is_swept() const noexcept { return unvisited_.empty(); }

  /// Returns the sweep's next member, which stays in the list, or null when the sweep is finished.
  T* next() noexcept {
    if (unvisited_.empty()) return nullptr;
    visited_.splice(visited_.end(), unvisited_, unvisited_.begin());
    return &visited_.back();
  }

  /// Visits every member, whatever the state of the sweep. `visit` must not add or remove any.
  template <class Visit>
  void for_each(Visit visit) {
    for (T& member : visited_) visit(member);
    for (T& member : unvisited_) visit(member);
  }
  template <class Visit>
  void for_each(Visit visit) const {
    for (const T& member : visited_) visit(member);
    for (const T& member : unvisited_) visit(member);
  }

 private:
  list<T, Tag> visited_;
  list<T, Tag> unvisited_;
};

using sorted_hook = boost::intrusive::set_base_hook<auto_unlink>;

/// A multiset ordered by `T`'s `operator<`. Equal members stay in the order of their insertion.
template <class T>
using sorted = boost::intrusive::multiset<T, boost::intrusive::constant_time_size<false>>;

}  // namespace convene::core
