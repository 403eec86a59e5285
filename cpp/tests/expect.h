// One macro is all that these tests need, and it keeps the C++ build free of dependencies.
#pragma once

#include <cstdio>

inline int failures = 0;

#define EXPECT(...)                                                                   \
  do {                                                                                \
    if (!(__VA_ARGS__) && ++failures <= 20) {                                         \
      std::fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
    }                                                                                 \
  } while (false)
