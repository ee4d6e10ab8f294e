// The contract of RowStore. Every implementation must be listed in `create_stores`.

#include <numeric>

#include "server/storage/memory_row_store.h"
#include "tests/support/device_fixture.h"

namespace gradshard::detail {
namespace {

class RowStoreContract : public DeviceTest {
 protected:
  static constexpr std::int64_t kWidth = 3;

  /// Runs `check` on an empty store of each implementation.
  void for_each_store(FunctionRef<void(RowStore&)> check, bool has_accumulator = true) {
    const StreamScope scope(context, nullptr);
    for (const auto& store : create_stores({kWidth, has_accumulator})) check(*store);
  }

  static std::vector<std::unique_ptr<RowStore>> create_stores(SlotLayout layout) {
    std::vector<std::unique_ptr<RowStore>> stores;
    stores.push_back(std::make_unique<MemoryRowStore>(layout, get_device()));
    return stores;
  }

  static SlotSpan make_span(const Ids& slots, Placement placement = {}) {
    const Tensor values = make_ids(slots);
    return {make_index_array(values),
            values.numel(),
            std::ranges::max(slots) + 1,
            placement,
            std::ranges::contains(slots, kNoRow),
            values.owner()};
  }

  /// Writes `value` to every word of each slot, and `-value` to its accumulator, as kernels do.
  void write_slots(RowStore& store, const Ids& slots, float value, Placement placement = {}) {
    const ResidentRows resident =
        store.pin_rows(make_span(slots, placement), AccessMode::read_write);
    const auto fill_column_range = [&](float* target, std::int64_t width, float word) {
      const Tensor words = make_matrix(Floats(slots.size() * width, word), width);
      context.get_backend(get_device())
          .for_each_element(
              AssignRows{static_cast<const std::int64_t*>(resident.indices.values.data),
                         words.data<float>(), target, width, width, resident.indices.placement},
              std::ssize(slots), width);
      context.synchronize();
    };
    fill_column_range(resident.rows, kWidth, value);
    fill_column_range(resident.accumulators, 1, -value);
  }

  /// Returns the value that `write_slots` has given each slot, having checked all of its words.
  Floats read_slots(RowStore& store, const Ids& slots) {
    Floats rows(slots.size() * kWidth, 99);
    Floats accumulators(slots.size(), 99);
    store.copy_rows(context, make_span(slots),
                    {Tensor(rows, {std::ssize(slots), kWidth}), accumulators});
    Floats values;
    for (std::size_t i = 0; i < slots.size(); ++i) {
      values.push_back(-accumulators[i]);
      EXPECT_THAT(std::span(rows).subspan(i * kWidth, kWidth), testing::Each(values.back())) << i;
    }
    return values;
  }

  Workspace workspace{1};
  Context& context = workspace.context();
};
INSTANTIATE_ON_DEVICES(RowStoreContract, kCpuAndGpu);

TEST_P(RowStoreContract, ReservedSlotsReadAsZeros) {
  for_each_store([&](RowStore& store) {
    EXPECT_EQ(store.get_device(), get_device());
    store.reserve_slots(context, 5);
    EXPECT_EQ(read_slots(store, {4, 0, 2}), (Floats{0, 0, 0}));
  });
}

TEST_P(RowStoreContract, WritesToPinnedRowsReachOnlyTheirSlots) {
  for_each_store([&](RowStore& store) {
    store.reserve_slots(context, 6);
    write_slots(store, {5, 1}, 7);
    write_slots(store, {1, 2}, 8);
    EXPECT_EQ(read_slots(store, {0, 1, 2, 3, 5, 5}), (Floats{0, 8, 8, 0, 7, 7}));
  });
}

TEST_P(RowStoreContract, PinRowsAppliesThePlacementOfTheSpan) {
  for_each_store([&](RowStore& store) {
    store.reserve_slots(context, 4);
    write_slots(store, {4, 11}, 7, Placement(3));
    EXPECT_EQ(read_slots(store, {0, 1, 2, 3}), (Floats{0, 7, 0, 7}));
  });
}

TEST_P(RowStoreContract, MissingRowsAreNotWrittenAndReadAsZeros) {
  for_each_store([&](RowStore& store) {
    store.reserve_slots(context, 2);
    write_slots(store, {kNoRow, 1}, 7);
    EXPECT_EQ(read_slots(store, {1, kNoRow, 0}), (Floats{7, 0, 0}));
  });
}

TEST_P(RowStoreContract, PinRangeAndPinRowsShowEachOthersWrites) {
  for_each_store([&](RowStore& store) {
    store.reserve_slots(context, 4);
    write_slots(store, {2}, 7);
    const SlotArrays range = store.pin_range(1, 3, AccessMode::read_write);
    EXPECT_EQ(to_floats(range.rows), (Floats{0, 0, 0, 7, 7, 7}));
    range.rows[0].copy_from(Floats(kWidth, 5));
    range.accumulators.slice(0, 1).copy_from(Floats{-5});
    EXPECT_EQ(read_slots(store, {0, 1, 2, 3}), (Floats{0, 5, 7, 0}));
  });
}

// The sizes cross from heap blocks to mappings, which then grow without a copy.
TEST_P(RowStoreContract, ReserveSlotsKeepsContentsAndAddsZeros) {
  for_each_store([&](RowStore& store) {
    Ids written;
    for (const std::int64_t slot_count : {1, 2, 100, 200'000, 200'001, 700'000, 3'000'000}) {
      store.reserve_slots(context, slot_count);
      EXPECT_EQ(read_slots(store, {slot_count - 1}), Floats{0});
      written.push_back(slot_count - 1);
      write_slots(store, {written.back()}, static_cast<float>(written.size()));
    }
    store.reserve_slots(context, 1);
    EXPECT_EQ(read_slots(store, written), (Floats{1, 2, 3, 4, 5, 6, 7}));
  });
}

TEST_P(RowStoreContract, TrimRangeAndDiscardSlotsKeepTheOtherSlots) {
  for_each_store([&](RowStore& store) {
    store.reserve_slots(context, 2'000'000);
    write_slots(store, {0, 999'999, 1'000'000}, 7);
    store.trim_range(1, 999'999);
    store.discard_slots(1'000'000);
    EXPECT_EQ(read_slots(store, {0, 1, 999'999}), (Floats{7, 0, 7}));
  });
}

TEST_P(RowStoreContract, ReserveSlotsChangesNothingWhenOutOfMemory) {
  for_each_store([&](RowStore& store) {
    for (const std::int64_t slot_count : {10, 1'000'000}) {
      store.reserve_slots(context, slot_count);
      write_slots(store, {slot_count - 1}, 7);
      EXPECT_THROW(store.reserve_slots(context, std::int64_t{1} << 50), OutOfMemory);
      EXPECT_EQ(read_slots(store, {slot_count - 1, 0}), (Floats{7, 0}));
    }
  });
}

TEST_P(RowStoreContract, CopyRowsLeavesThePaddingOfAWiderOutput) {
  constexpr std::int64_t kCount = 100'000;  // Several chunks.
  Ids slots(kCount);
  std::ranges::iota(slots, 0);
  Floats stored(kCount * kWidth);
  std::ranges::iota(stored, 0);
  Floats expected;
  for (const auto row : stored | std::views::chunk(kWidth)) {
    expected.append_range(row);
    expected.push_back(-1);
  }
  const auto check = [&](RowStore& store) {
    store.reserve_slots(context, kCount);
    store.pin_range(0, kCount, AccessMode::read_write)
        .rows.copy_from(Tensor(stored, {kCount, kWidth}));
    Floats output(expected.size(), -1);
    store.copy_rows(context, make_span(slots),
                    {Tensor(output).strided({kCount, kWidth}, {kWidth + 1, 1}), {}});
    EXPECT_TRUE(output == expected);
  };
  for_each_store(check, false);
}

}  // namespace
}  // namespace gradshard::detail
