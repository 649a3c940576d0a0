#pragma once

// A program and the library share Asio's objects, so both must use the same version and options.
// Each file that includes this header refers to a symbol whose name spells those out. The library
// defines only the symbol for its own build, so a mismatch is a link error.

#include <asio/detail/config.hpp>
#include <asio/version.hpp>

#if __cplusplus < 202002L
#error "convene needs C++20 or later"
#endif

#if ASIO_VERSION < 103400
#error "convene needs Asio 1.34 or later, but an older one comes first in the include path"
#endif

#define CONVENE_ASIO_QUOTE(text) #text
#define CONVENE_ASIO_TEXT(macro) CONVENE_ASIO_QUOTE(macro)

#if defined(ASIO_HAS_IO_URING_AS_DEFAULT)
#define CONVENE_ASIO_REACTOR "_io_uring"
#elif defined(ASIO_HAS_IO_URING)
#define CONVENE_ASIO_REACTOR "_epoll_and_io_uring"
#elif defined(ASIO_HAS_EPOLL)
#define CONVENE_ASIO_REACTOR "_epoll"
#else
#define CONVENE_ASIO_REACTOR "_select"
#endif

// Each option below changes a layout, how an object is freed, or which side owns Asio's statics.

#if !defined(ASIO_HAS_EVENTFD)
#define CONVENE_ASIO_EVENTFD "_no_eventfd"
#else
#define CONVENE_ASIO_EVENTFD
#endif

#if !defined(ASIO_HAS_THREADS)
#define CONVENE_ASIO_THREADS "_no_threads"
#elif !defined(ASIO_HAS_PTHREADS)
#define CONVENE_ASIO_THREADS "_no_pthreads"
#elif !defined(ASIO_HAS_THREAD_KEYWORD_EXTENSION)
#define CONVENE_ASIO_THREADS "_no_thread_keyword"
#else
#define CONVENE_ASIO_THREADS
#endif

#if defined(ASIO_CUSTOM_HANDLER_TRACKING)
#define CONVENE_ASIO_TRACKING "_custom_handler_tracking"
#elif defined(ASIO_ENABLE_HANDLER_TRACKING)
#define CONVENE_ASIO_TRACKING "_handler_tracking"
#else
#define CONVENE_ASIO_TRACKING
#endif

#if defined(ASIO_ENABLE_BUFFER_DEBUGGING) || \
    (defined(_GLIBCXX_DEBUG) && !defined(ASIO_DISABLE_BUFFER_DEBUGGING))
#define CONVENE_ASIO_BUFFERS "_buffer_debugging"
#else
#define CONVENE_ASIO_BUFFERS
#endif

#if !defined(ASIO_HEADER_ONLY)
#define CONVENE_ASIO_COMPILATION "_separate_compilation"
#else
#define CONVENE_ASIO_COMPILATION
#endif

#if defined(ASIO_DISABLE_VISIBILITY)
#define CONVENE_ASIO_VISIBILITY "_no_visibility"
#else
#define CONVENE_ASIO_VISIBILITY
#endif

#if defined(ASIO_NO_EXCEPTIONS)
#define CONVENE_ASIO_EXCEPTIONS "_no_exceptions"
#else
#define CONVENE_ASIO_EXCEPTIONS
#endif

#if defined(ASIO_NO_TYPEID)
#define CONVENE_ASIO_TYPEID "_no_typeid"
#else
#define CONVENE_ASIO_TYPEID
#endif

#if defined(ASIO_USE_TS_EXECUTOR_AS_DEFAULT)
#define CONVENE_ASIO_EXECUTOR "_ts_executor"
#else
#define CONVENE_ASIO_EXECUTOR
#endif

#if !defined(ASIO_HAS_STD_ALIGNED_ALLOC)
#define CONVENE_ASIO_ALIGNMENT "_no_aligned_alloc"
#else
#define CONVENE_ASIO_ALIGNMENT
#endif

#if defined(ASIO_DISABLE_SMALL_BLOCK_RECYCLING)
#define CONVENE_ASIO_BLOCKS "_no_block_recycling"
#else
#define CONVENE_ASIO_BLOCKS
#endif

#if defined(ASIO_DISABLE_AWAITABLE_FRAME_RECYCLING)
#define CONVENE_ASIO_FRAMES "_no_frame_recycling"
#else
#define CONVENE_ASIO_FRAMES
#endif

#if defined(ASIO_RECYCLING_ALLOCATOR_CACHE_SIZE) && ASIO_RECYCLING_ALLOCATOR_CACHE_SIZE != 2
#define CONVENE_ASIO_CACHE "_cache_size_" CONVENE_ASIO_TEXT(ASIO_RECYCLING_ALLOCATOR_CACHE_SIZE)
#else
#define CONVENE_ASIO_CACHE
#endif

namespace convene::detail {

extern const char same_asio asm(
    "convene_library_must_be_built_with_this_programs_asio_" CONVENE_ASIO_TEXT(
        ASIO_VERSION) CONVENE_ASIO_REACTOR CONVENE_ASIO_EVENTFD CONVENE_ASIO_THREADS
        CONVENE_ASIO_TRACKING CONVENE_ASIO_BUFFERS CONVENE_ASIO_COMPILATION CONVENE_ASIO_VISIBILITY
            CONVENE_ASIO_EXCEPTIONS CONVENE_ASIO_TYPEID CONVENE_ASIO_EXECUTOR CONVENE_ASIO_ALIGNMENT
                CONVENE_ASIO_BLOCKS CONVENE_ASIO_FRAMES CONVENE_ASIO_CACHE);

// Nothing reads this pointer: `used` keeps it from the optimiser, and `retain` from --gc-sections.
// It is not inline, since the linker would then keep, and check, only one file's copy.
[[gnu::used, gnu::retain]] static const char* const needs_same_asio = &same_asio;

}  // namespace convene::detail
