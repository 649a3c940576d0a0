#include "comm/records.hpp"

namespace convene::comm {

void source_list::add(std::weak_ptr<operation_source> source) {
  const std::lock_guard lock(mutex_);
  if (sources_.size() == sources_.capacity()) {
    std::erase_if(sources_, [](const std::weak_ptr<operation_source>& s) { return s.expired(); });
    sources_.reserve(2 * sources_.size());
  }
  sources_.push_back(std::move(source));
}

std::vector<std::shared_ptr<operation_source>> source_list::present() const {
  std::vector<std::shared_ptr<operation_source>> found;
  const std::lock_guard lock(mutex_);
  for (const std::weak_ptr<operation_source>& source : sources_) {
    if (auto alive = source.lock()) found.push_back(std::move(alive));
  }
  return found;
}

operation_record describe(const comm_state& comm, std::string_view name) {
  operation_record record;
  record.name = name;
  record.communicator = comm.id;
  if (comm.parent) record.lane = comm.number;
  record.rank = comm.ranks->rank();
  record.world_rank = comm.ranks->peer_of(record.rank);
  record.size = comm.ranks->size();
  return record;
}

operation_record describe(const comm_state& comm, const detail::operation& op) {
  operation_record record = describe(comm, to_string(op.args.kind));
  if (has_trait(op.args.kind, detail::op_trait::rooted | detail::op_trait::paired) && op.args.peer >= 0) record.peer = op.args.peer;
  record.tag = op.args.opts.tag;
  record.bytes = op.bytes();
  return record;
}

}  // namespace convene::comm
