#include <convene/detail/op_args.hpp>

namespace convene::detail {

void op_args::keep_views(const const_strided_view& input, const strided_view& output) noexcept try {
  op_extras& kept = extras.edit();
  kept.layouts = {view_access::layout_of(input), view_access::layout_of(output)};
  kept.owners = {view_access::owner_of(input), view_access::owner_of(output)};
} catch (const std::bad_alloc&) {
  lacks_extras = true;
}

}  // namespace convene::detail
