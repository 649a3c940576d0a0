#pragma once

// Each probe runs in its own process. It returns what it has found, or throws if that is missing.

#include <string>

namespace convene::run::probes {

// links.cpp
std::string shared_memory();
std::string single_copy();
std::string pidfd();
std::string tcp_v4();
std::string tcp_v6();
std::string uring();
std::string interfaces();

// gpus.cpp
std::string cuda_driver();
std::string cuda_runtime();
std::string gpus();
std::string nccl();

// limits.cpp
std::string descriptors();
std::string processors();
std::string memory();

// settings.cpp
std::string security();
std::string settings();
std::string unknown_settings();

}  // namespace convene::run::probes
