#include <stdexcept>

#include "skip_gram.h"

namespace word2vec {

void compute_gradients_on_gpu(const SkipGram& /*model*/) {
  throw std::runtime_error("cannot use --device cuda: word2vec was built without CUDA");
}

}  // namespace word2vec
