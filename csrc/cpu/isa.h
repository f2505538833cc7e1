// Every .cpp file under csrc/cpu is compiled once for each instruction set, with FK_ISA as its
// name.
//
// A kernel is declared with FK_CPU_KERNEL in its family's header, and defined, with everything that
// it uses, in namespace fk::FK_ISA. The bindings pick one of the copies at run time.
#pragma once

#include "tensor.h"

#define FK_CPU_KERNEL(declaration) \
  namespace fk::baseline {         \
  declaration;                     \
  }                                \
  namespace fk::avx2 {             \
  declaration;                     \
  }                                \
  namespace fk::avx512 {           \
  declaration;                     \
  }

namespace fk {

// torch.get_num_threads() of the calling thread, set by the bindings before each kernel.
inline thread_local int thread_count = 1;

}  // namespace fk
