#pragma once

// Intrusive containers, whose members leave them when they are destroyed.

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>

namespace convene::core {

using auto_unlink = boost::intrusive::link_mode<boost::intrusive::auto_unlink>;

/// `Tag` says what a list holds its members for.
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

using sorted_hook = boost::intrusive::set_base_hook<auto_unlink>;

/// In the order of `T`'s `operator<`, and equal members in the order of their insertion.
template <class T>
using sorted = boost::intrusive::multiset<T, boost::intrusive::constant_time_size<false>>;

}  // namespace convene::core
