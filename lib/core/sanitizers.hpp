#pragma once

// g++ and clang say in different ways that a sanitizer is on.

#ifdef __has_feature
#define CONVENE_HAS_FEATURE(name) __has_feature(name)
#else
#define CONVENE_HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || CONVENE_HAS_FEATURE(address_sanitizer)
#define CONVENE_ADDRESS_SANITIZER
#endif

#if defined(__SANITIZE_THREAD__) || CONVENE_HAS_FEATURE(thread_sanitizer)
#define CONVENE_THREAD_SANITIZER
#endif
