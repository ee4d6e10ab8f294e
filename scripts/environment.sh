# shellcheck shell=bash
# Source this file in the root of a scripts/pack archive to select its programs and libraries.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# NCCL and cuSPARSE may come with PyTorch's packages, or with the toolkit.
nvidia_libraries=$(python3 -c '
import glob, sys
print(*(found for path in sys.path for found in glob.glob(f"{path}/nvidia/*/lib")), "/usr/local/cuda/lib64", sep=":")')

export PATH=$root/bin:$PATH
export LD_LIBRARY_PATH=$root/lib:$nvidia_libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export OPAL_PREFIX=$root/mpi OPAL_SYSCONFDIR=$root/mpi/etc OPAL_BINDIR=$root/bin
export OMPI_MCA_mca_base_component_path=$root/mpi/mca
export PMIX_INSTALL_PREFIX=$root/mpi/pmix
export PMIX_MCA_mca_base_component_path=$root/mpi/pmix/lib/pmix
export OMPI_MCA_plm=isolated OMPI_MCA_btl=self,vader OMPI_MCA_btl_vader_single_copy_mechanism=none
