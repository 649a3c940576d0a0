#pragma once

namespace convene::bench {

/// The last rank joins the others, again and again, while they run small all-reduces. With
/// `trying`, it does so only a few times.
int measure_joining(bool json, bool trying);

}  // namespace convene::bench
