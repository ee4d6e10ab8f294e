// What PyTorch 2.16 prints for the tensors that printing_test.cpp creates.

#pragma once

namespace gradshard {

inline constexpr const char* kPrintedCscCases = R"(
tensor(ccol_indices=tensor([0, 2, 4]),
       row_indices=tensor([0, 1, 0, 1]),
       values=tensor([1., 2., 3., 4.]), size=(2, 2), nnz=4,
       layout=torch.sparse_csc)
tensor([0, 2, 4], dtype=torch.int32)
tensor([0, 1, 0, 1], dtype=torch.int32)
tensor([1., 2., 3., 4.])
tensor(ccol_indices=tensor([0]),
       row_indices=tensor([], size=(0,)),
       values=tensor([], size=(0,)), size=(0, 0), nnz=0,
       layout=torch.sparse_csc)
tensor([0], dtype=torch.int32)
tensor([], dtype=torch.int32)
tensor([])
tensor(ccol_indices=tensor([[0, 2, 4],
                            [0, 2, 4]]),
       row_indices=tensor([[0, 1, 0, 1],
                           [0, 1, 0, 1]]),
       values=tensor([[1., 2., 3., 4.],
                      [1., 2., 3., 4.]]), size=(2, 2, 2), nnz=4,
       layout=torch.sparse_csc)
tensor([[0, 2, 4],
        [0, 2, 4]], dtype=torch.int32)
tensor([[0, 1, 0, 1],
        [0, 1, 0, 1]], dtype=torch.int32)
tensor([[1., 2., 3., 4.],
        [1., 2., 3., 4.]])
tensor(ccol_indices=tensor([[[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]],

                            [[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]]]),
       row_indices=tensor([[[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]],

                           [[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]]]),
       values=tensor([[[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]],

                      [[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]]]), size=(2, 3, 2, 2), nnz=4,
       layout=torch.sparse_csc)
tensor([[[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]],

        [[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]]], dtype=torch.int32)
tensor([[[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]],

        [[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]]], dtype=torch.int32)
tensor([[[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]],

        [[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]]])
tensor(ccol_indices=tensor([0, 2, 4]),
       row_indices=tensor([0, 1, 0, 1]),
       values=tensor([1., 2., 3., 4.]), size=(2, 2), nnz=4,
       dtype=torch.float64, layout=torch.sparse_csc)
tensor([0, 2, 4], dtype=torch.int32)
tensor([0, 1, 0, 1], dtype=torch.int32)
tensor([1., 2., 3., 4.], dtype=torch.float64)
tensor(ccol_indices=tensor([0]),
       row_indices=tensor([], size=(0,)),
       values=tensor([], size=(0,)), size=(0, 0), nnz=0, dtype=torch.float64,
       layout=torch.sparse_csc)
tensor([0], dtype=torch.int32)
tensor([], dtype=torch.int32)
tensor([], dtype=torch.float64)
tensor(ccol_indices=tensor([[0, 2, 4],
                            [0, 2, 4]]),
       row_indices=tensor([[0, 1, 0, 1],
                           [0, 1, 0, 1]]),
       values=tensor([[1., 2., 3., 4.],
                      [1., 2., 3., 4.]]), size=(2, 2, 2), nnz=4,
       dtype=torch.float64, layout=torch.sparse_csc)
tensor([[0, 2, 4],
        [0, 2, 4]], dtype=torch.int32)
tensor([[0, 1, 0, 1],
        [0, 1, 0, 1]], dtype=torch.int32)
tensor([[1., 2., 3., 4.],
        [1., 2., 3., 4.]], dtype=torch.float64)
tensor(ccol_indices=tensor([[[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]],

                            [[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]]]),
       row_indices=tensor([[[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]],

                           [[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]]]),
       values=tensor([[[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]],

                      [[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]]]), size=(2, 3, 2, 2), nnz=4,
       dtype=torch.float64, layout=torch.sparse_csc)
tensor([[[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]],

        [[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]]], dtype=torch.int32)
tensor([[[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]],

        [[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]]], dtype=torch.int32)
tensor([[[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]],

        [[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]]], dtype=torch.float64)
tensor(ccol_indices=tensor([0, 2, 4]),
       row_indices=tensor([0, 1, 0, 1]),
       values=tensor([1., 2., 3., 4.]), size=(2, 2), nnz=4,
       layout=torch.sparse_csc)
tensor([0, 2, 4])
tensor([0, 1, 0, 1])
tensor([1., 2., 3., 4.])
tensor(ccol_indices=tensor([0]),
       row_indices=tensor([], size=(0,)),
       values=tensor([], size=(0,)), size=(0, 0), nnz=0,
       layout=torch.sparse_csc)
tensor([0])
tensor([], dtype=torch.int64)
tensor([])
tensor(ccol_indices=tensor([[0, 2, 4],
                            [0, 2, 4]]),
       row_indices=tensor([[0, 1, 0, 1],
                           [0, 1, 0, 1]]),
       values=tensor([[1., 2., 3., 4.],
                      [1., 2., 3., 4.]]), size=(2, 2, 2), nnz=4,
       layout=torch.sparse_csc)
tensor([[0, 2, 4],
        [0, 2, 4]])
tensor([[0, 1, 0, 1],
        [0, 1, 0, 1]])
tensor([[1., 2., 3., 4.],
        [1., 2., 3., 4.]])
tensor(ccol_indices=tensor([[[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]],

                            [[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]]]),
       row_indices=tensor([[[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]],

                           [[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]]]),
       values=tensor([[[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]],

                      [[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]]]), size=(2, 3, 2, 2), nnz=4,
       layout=torch.sparse_csc)
tensor([[[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]],

        [[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]]])
tensor([[[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]],

        [[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]]])
tensor([[[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]],

        [[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]]])
tensor(ccol_indices=tensor([0, 2, 4]),
       row_indices=tensor([0, 1, 0, 1]),
       values=tensor([1., 2., 3., 4.]), size=(2, 2), nnz=4,
       dtype=torch.float64, layout=torch.sparse_csc)
tensor([0, 2, 4])
tensor([0, 1, 0, 1])
tensor([1., 2., 3., 4.], dtype=torch.float64)
tensor(ccol_indices=tensor([0]),
       row_indices=tensor([], size=(0,)),
       values=tensor([], size=(0,)), size=(0, 0), nnz=0, dtype=torch.float64,
       layout=torch.sparse_csc)
tensor([0])
tensor([], dtype=torch.int64)
tensor([], dtype=torch.float64)
tensor(ccol_indices=tensor([[0, 2, 4],
                            [0, 2, 4]]),
       row_indices=tensor([[0, 1, 0, 1],
                           [0, 1, 0, 1]]),
       values=tensor([[1., 2., 3., 4.],
                      [1., 2., 3., 4.]]), size=(2, 2, 2), nnz=4,
       dtype=torch.float64, layout=torch.sparse_csc)
tensor([[0, 2, 4],
        [0, 2, 4]])
tensor([[0, 1, 0, 1],
        [0, 1, 0, 1]])
tensor([[1., 2., 3., 4.],
        [1., 2., 3., 4.]], dtype=torch.float64)
tensor(ccol_indices=tensor([[[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]],

                            [[0, 2, 4],
                             [0, 2, 4],
                             [0, 2, 4]]]),
       row_indices=tensor([[[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]],

                           [[0, 1, 0, 1],
                            [0, 1, 0, 1],
                            [0, 1, 0, 1]]]),
       values=tensor([[[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]],

                      [[1., 2., 3., 4.],
                       [1., 2., 3., 4.],
                       [1., 2., 3., 4.]]]), size=(2, 3, 2, 2), nnz=4,
       dtype=torch.float64, layout=torch.sparse_csc)
tensor([[[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]],

        [[0, 2, 4],
         [0, 2, 4],
         [0, 2, 4]]])
tensor([[[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]],

        [[0, 1, 0, 1],
         [0, 1, 0, 1],
         [0, 1, 0, 1]]])
tensor([[[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]],

        [[1., 2., 3., 4.],
         [1., 2., 3., 4.],
         [1., 2., 3., 4.]]], dtype=torch.float64)
)";

inline constexpr const char* kPrintedOtherCases = R"(
tensor(3.5000)
tensor([1., nan, -inf, -0.])
tensor([1.0000e-05, 1.5000e+00])
tensor([1.0000e+00, 2.0000e+03], dtype=torch.float64)
tensor([0., 0.])
tensor([           -7, 1099511627776])
tensor([], size=(2, 0), dtype=torch.int64)
tensor([0.0000, 0.2500, 0.5000, 0.7500, 1.0000, 1.2500, 1.5000, 1.7500, 2.0000,
        2.2500, 2.5000, 2.7500, 3.0000, 3.2500, 3.5000, 3.7500, 4.0000, 4.2500,
        4.5000, 4.7500, 5.0000, 5.2500, 5.5000, 5.7500, 6.0000, 6.2500, 6.5000,
        6.7500, 7.0000, 7.2500])
tensor([   0,    1,    2,  ...,  998,  999, 1000], dtype=torch.int32)
tensor([[[0.0000e+00, 1.0000e+00, 2.0000e+00,  ..., 7.7000e+01,
          7.8000e+01, 7.9000e+01],
         [8.0000e+01, 8.1000e+01, 8.2000e+01,  ..., 1.5700e+02,
          1.5800e+02, 1.5900e+02],
         [1.6000e+02, 1.6100e+02, 1.6200e+02,  ..., 2.3700e+02,
          2.3800e+02, 2.3900e+02],
         ...,
         [3.2000e+02, 3.2100e+02, 3.2200e+02,  ..., 3.9700e+02,
          3.9800e+02, 3.9900e+02],
         [4.0000e+02, 4.0100e+02, 4.0200e+02,  ..., 4.7700e+02,
          4.7800e+02, 4.7900e+02],
         [4.8000e+02, 4.8100e+02, 4.8200e+02,  ..., 5.5700e+02,
          5.5800e+02, 5.5900e+02]],

        [[5.6000e+02, 5.6100e+02, 5.6200e+02,  ..., 6.3700e+02,
          6.3800e+02, 6.3900e+02],
         [6.4000e+02, 6.4100e+02, 6.4200e+02,  ..., 7.1700e+02,
          7.1800e+02, 7.1900e+02],
         [7.2000e+02, 7.2100e+02, 7.2200e+02,  ..., 7.9700e+02,
          7.9800e+02, 7.9900e+02],
         ...,
         [8.8000e+02, 8.8100e+02, 8.8200e+02,  ..., 9.5700e+02,
          9.5800e+02, 9.5900e+02],
         [9.6000e+02, 9.6100e+02, 9.6200e+02,  ..., 1.0370e+03,
          1.0380e+03, 1.0390e+03],
         [1.0400e+03, 1.0410e+03, 1.0420e+03,  ..., 1.1170e+03,
          1.1180e+03, 1.1190e+03]]])
tensor(indices=tensor([[0, 1, 1],
                       [2, 0, 2]]),
       values=tensor([3.0000, 4.0000, 5.5000]),
       size=(2, 3), nnz=3, layout=torch.sparse_coo)
tensor(indices=tensor([[1]]),
       values=tensor([[1, 2]]),
       size=(4, 2), nnz=1, dtype=torch.int32, layout=torch.sparse_coo)
tensor(indices=tensor([], size=(1, 0)),
       values=tensor([], size=(0,)),
       size=(5,), nnz=0, layout=torch.sparse_coo)
tensor(indices=tensor([[   0,    1,    2,  ..., 1197, 1198, 1199]]),
       values=tensor([0.0000e+00, 1.0000e+00, 2.0000e+00,  ...,
                      1.1970e+03, 1.1980e+03, 1.1990e+03]),
       size=(1200,), nnz=1200, dtype=torch.float64, layout=torch.sparse_coo)
tensor(crow_indices=tensor([0, 1, 2]),
       col_indices=tensor([1, 0]),
       values=tensor([1., 2.]), size=(2, 2), nnz=2, layout=torch.sparse_csr)
tensor(crow_indices=tensor([   0,   39,   79,  119,  159,  199,  239,  279,
                             319,  359,  399,  439,  479,  519,  559,  599,
                             639,  679,  719,  759,  799,  839,  879,  919,
                             959,  999, 1039, 1079, 1119, 1159, 1199]),
       col_indices=tensor([ 1,  2,  3,  ..., 37, 38, 39]),
       values=tensor([   1,    2,    3,  ..., 1197, 1198, 1199]),
       size=(30, 40), nnz=1199, layout=torch.sparse_csr)
)";

}  // namespace gradshard
