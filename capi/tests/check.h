// What the C++ tests share. Each is a program that runs the case which its argument names.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#define CHECK(...)                                                              \
  do {                                                                          \
    if (!(__VA_ARGS__)) {                                                       \
      std::fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::_Exit(1);                                                            \
    }                                                                           \
  } while (0)

struct Case {
  const char* name;
  void (*run)();
};

#define CASE(name) Case{#name, name}

inline bool same(const char* a, const char* b) { return a && std::strcmp(a, b) == 0; }

// With no argument it lists the cases, since each needs a process of its own.
inline int run_case(int argc, char** argv, std::initializer_list<Case> cases) {
  for (const Case& known : cases) {
    if (argc < 2) {
      std::puts(known.name);
    } else if (same(argv[1], known.name)) {
      known.run();
      return 0;
    }
  }
  return argc < 2 ? 0 : 2;
}
