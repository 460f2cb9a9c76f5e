// The stand-in driver as one unit, which compiles fastest. See driver.h.
#include "blocks.cc"
#include "context.cc"
#include "kernels.cc"
#include "memory.cc"
#include "streams.cc"
