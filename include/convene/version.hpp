#pragma once

// The version of these headers. The build rejects one that differs from meson.build's.

// NOLINTBEGIN(modernize-macro-to-enum): they are for #if.
#define CONVENE_VERSION_MAJOR 0
#define CONVENE_VERSION_MINOR 1
#define CONVENE_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

#define CONVENE_VERSION_STRING "0.1.0"
