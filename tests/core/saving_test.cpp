#include <filesystem>

#include "tests/support/programs.h"
#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

class Saving : public SparseTest {
 protected:
  template <class T>
  T save_and_load(const T& tensor) const {
    save(path, tensor);
    return load<T>(path, get_device());
  }

  void write_safetensors(const std::string& header, const std::string& data) const {
    const std::uint64_t length = header.size();
    write_file(path, std::string(reinterpret_cast<const char*>(&length), 8) + header + data);
  }

  std::string get_load_error() const {
    const std::string message = get_error_message<FileError>([&] { load(path, get_device()); });
    EXPECT_THAT(message, HasSubstr(path));
    return message;
  }

  TemporaryDirectory directory;
  std::string path = directory / "tensor.safetensors";
};
INSTANTIATE_ON_DEVICES(Saving, kCpuAndGpu);

TEST_P(Saving, RoundTripPreservesHalfPrecisionRows) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const SelectedRows float32_rows = make_selected_rows({3, 1}, {0.5, -2}, 4);
    const SelectedRows half_rows(float32_rows.rows(), float32_rows.values().to(dtype), 4);
    EXPECT_THAT(to_string(save_and_load(half_rows)),
                AllOf(HasSubstr("[[3, 1]]"), HasSubstr("-2.0000"), HasSubstr(to_string(dtype))));
    EXPECT_THAT(get_error_message(
                    [&] { save(path, SelectedRows(half_rows.rows(), half_rows.values(), 3)); }),
                HasSubstr("index 3"));
  }
}

TEST_P(Saving, RoundTripPreservesEveryKindAndDtype) {
  Random random(1);
  for (const DType dtype : kValueTypes) {
    const CooTensor sparse = make_random_coo(random, {6, 5}, 2, 9, dtype);
    const CooTensor hybrid = make_random_coo(random, {6, 5}, 1, 4, dtype);
    const std::vector<AnyTensor> tensors{
        copy_with_swapped_strides(sparse.to_dense()),
        make_random_dense(random, {}, dtype),
        make_random_dense(random, {3, 0}, dtype),
        hybrid.to_selected_rows(),
        sparse,
        hybrid.coalesce(),
        CooTensor::zeros({1LL << 40}, dtype, get_device()),
        CompressedTensor::from_coo(sparse, Layout::csr),
        CompressedTensor::from_coo(sparse, Layout::csc),
        RaggedTensor::parse("[[1] [2 3] []]", dtype, get_device()),
        RaggedTensor::parse("[[[1] [2 3] []] [[10]]]", dtype, get_device())};
    const auto describe = [](const auto& tensor) {
      return to_string(tensor) + to_string(tensor.device());
    };
    for (const AnyTensor& tensor : tensors) {
      const AnyTensor loaded = save_and_load(tensor);
      EXPECT_EQ(loaded.index(), tensor.index());
      EXPECT_EQ(std::visit(describe, loaded), std::visit(describe, tensor));
    }
    EXPECT_EQ(save_and_load(std::get<RaggedTensor>(tensors.back())),
              std::get<RaggedTensor>(tensors.back()));
    EXPECT_TRUE(save_and_load(sparse.coalesce()).is_coalesced());
    EXPECT_FALSE(save_and_load(sparse).is_coalesced());
  }
  const Floats values = random.draw_floats(1000);
  EXPECT_EQ(to_bits(to_floats(save_and_load(copy_to_device(values)))), to_bits(values));
}

TEST_P(Saving, LoadReadsFixtureOfEachFormatVersion) {
  for (const std::string version : {"1", "2"}) {
    const auto tensor =
        load<CooTensor>(GRADSHARD_FIXTURES "/tensor-v" + version + ".safetensors", get_device());
    EXPECT_EQ(to_dense_doubles(tensor), (Doubles{0, 0, 3, 9, 0, 0}));
  }
}

TEST_P(Saving, LoadNeverReturnsOtherTensorWhenBitIsFlipped) {
  const CooTensor sparse = make_coo(2, {0, 1, 1, 0}, {3, 4}, {2, 2});
  for (const AnyTensor& tensor : std::vector<AnyTensor>{
           make_tensor({1}, {1}), CompressedTensor::from_coo(sparse, Layout::csr)}) {
    save(path, tensor);
    const std::string valid_bytes = read_file(path);
    for (std::size_t bit = 0; bit < 8 * valid_bytes.size(); ++bit) {
      std::string bytes = valid_bytes;
      bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ 1 << bit % 8);
      write_file(path, bytes);
      const auto describe = [](const auto& alternative) { return to_string(alternative); };
      try {  // A flip may be harmless, as in the header's padding.
        EXPECT_EQ(std::visit(describe, load(path, get_device())), std::visit(describe, tensor))
            << bit;
      } catch (const FileError& error) {
        EXPECT_THAT(error.what(), HasSubstr(path));
      }
    }
  }
}

// Every later release must read this.
TEST_P(Saving, LoadReadsFormatVersion1AndSingleArrayFiles) {
  write_safetensors(R"({"__metadata__":{"gradshard.kind":"coo","gradshard.version":"1"},)"
                    R"("shape":{"dtype":"I64","shape":[1],"data_offsets":[0,8]},)"
                    R"("indices":{"dtype":"I32","shape":[1,1],"data_offsets":[8,12]},)"
                    R"("values":{"dtype":"I32","shape":[1],"data_offsets":[12,16]}})",
                    std::string("\3\0\0\0\0\0\0\0\1\0\0\0\7\0\0\0", 16));
  EXPECT_EQ(to_dense_doubles(load<CooTensor>(path, get_device())), (Doubles{0, 7, 0}));
  EXPECT_THAT(get_error_message<FileError>([&] { load<Tensor>(path); }),
              HasSubstr("holds a CooTensor"));

  write_safetensors(R"({"w":{"dtype":"I32","shape":[],"data_offsets":[0,4]}}  )",
                    std::string("\5\0\0\0", 4));
  EXPECT_EQ(to_doubles(load<Tensor>(path, get_device())), Doubles{5});
}

TEST_P(Saving, LoadReportsTheCauseWhenFileIsInvalid) {
  EXPECT_THAT(get_load_error(), HasSubstr("No such file"));
  save(path, make_coo(1, {0x41}, {1}, {100}));
  std::string valid_bytes = read_file(path);
  const auto get_error_after_replacing = [&](const std::string& old_bytes,
                                             const std::string& new_bytes) {
    write_file(path, std::string(valid_bytes)
                         .replace(valid_bytes.rfind(old_bytes), old_bytes.size(), new_bytes));
    return get_load_error();
  };
  EXPECT_THAT(get_error_after_replacing("A", "B"), HasSubstr("have the checksum"));
  EXPECT_THAT(get_error_after_replacing("checksum", "checksun"),
              HasSubstr("no gradshard.checksum"));
  EXPECT_THAT(get_error_after_replacing(R"(version":"2")", R"(version":"3")"),
              HasSubstr("version 3"));

  // In version 1, no checksum precedes the other checks.
  valid_bytes.replace(valid_bytes.find(R"(version":"2")"), 12, R"(version":"1")");
  valid_bytes.replace(valid_bytes.find("checksum"), 8, "obsolete");
  EXPECT_THAT(get_error_after_replacing("A", "z"), HasSubstr("index 122 at position 0"));
  EXPECT_THAT(get_error_after_replacing("coo", "bsr"), HasSubstr("'bsr'"));
  EXPECT_THAT(get_error_after_replacing("F64", "F16"), HasSubstr("F16"));
  EXPECT_THAT(get_error_after_replacing("F64", "F32"), HasSubstr("8 bytes"));
  EXPECT_THAT(get_error_after_replacing("values", "valuez"), HasSubstr("no array 'values'"));
  for (std::size_t size = 0; size < valid_bytes.size(); ++size) {
    write_file(path, valid_bytes.substr(0, size));
    EXPECT_THAT(get_load_error(), HasSubstr("truncated"));
  }
  write_file(path, "some text, which is not a tensor");
  EXPECT_THAT(get_load_error(), HasSubstr("not a safetensors file"));
}

TEST_P(Saving, LoadRejectsInvalidHeadersBeforeAllocating) {
  for (const std::string& header :
       {std::string(
            R"({"w":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}})"),
        std::string(R"({"w":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})"),
        std::string(R"({"w":{"dtype":"U8","shape":[-1],"data_offsets":[1,0]}})"),
        std::string(R"({"w":{"dtype":"U8","shape":[0],"data_offsets":[5,5]}})"),
        std::string(R"({"w":7})"), std::string(100'000, '[') + std::string(100'000, ']')}) {
    write_safetensors(header, "");
    EXPECT_THAT(get_load_error(), testing::AnyOf(HasSubstr("corrupt"), HasSubstr("truncated")));
  }
}

TEST_P(Saving, SaveKeepsTheExistingFileWhenItFails) {
  save(path, make_tensor({1}, {1}));
  EXPECT_THAT(get_error_message([&] { save(path, make_coo(1, {5}, {1}, {2})); }),
              HasSubstr("index 5"));
  EXPECT_THAT(get_error_message<FileError>([&] { save(directory / "absent/x", Tensor()); }),
              HasSubstr("absent/x"));
  EXPECT_THAT(get_error_message<FileError>([&] { save(directory / "", Tensor()); }),
              HasSubstr("not a regular file"));
  EXPECT_EQ(to_doubles(load<Tensor>(path)), Doubles{1});
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory / ""), {}), 1);
}

}  // namespace
}  // namespace gradshard
