"""Each chip's limits, against NVIDIA's own tables, occupancy calculator and assembler."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from phobos import target, toolkit
from phobos.explain.occupancy import occupancy
from phobos.target import FIRST_DRIVERS, FP8_PTX_VERSION, TARGETS

# From `cuda::arch_traits` in CCCL 3.3. For one SM: KB of shared memory, CTAs and threads. Then the bytes of shared
# memory that are reserved for each CTA.
PUBLISHED = {
    (7, 5): (64, 16, 1024, 0),
    (8, 0): (164, 32, 2048, 1024),
    (8, 6): (100, 16, 1536, 1024),
    (8, 9): (100, 24, 1536, 1024),
    (9, 0): (228, 32, 2048, 1024),
    (10, 0): (228, 32, 2048, 1024),
    (10, 3): (228, 32, 2048, 1024),
    (12, 0): (100, 24, 1536, 1024),
    (12, 1): (100, 24, 1536, 1024),
}
CALCULATOR = r"""
#include <cstdio>
#include <cuda_occupancy.h>

int main() {
    cudaOccDeviceProp card;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    cudaOccResult result;
    int threads;
    card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.warpSize = 32, card.numSms = 1, card.sharedMemPerBlock = 48 * 1024;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.numBlockBarriers = 1;
    while (scanf("%d %d %zu %d %zu %d %d %zu", &card.computeMajor, &card.computeMinor,
                 &card.sharedMemPerMultiprocessor, &card.maxThreadsPerMultiprocessor, &card.reservedSharedMemPerBlock,
                 &threads, &kernel.numRegs, &kernel.maxDynamicSharedSizeBytes) == 8) {
        card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor - card.reservedSharedMemPerBlock;
        size_t shared = kernel.maxDynamicSharedSizeBytes;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads, shared)) return 1;
        printf("%d\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


@pytest.mark.parametrize("chip", TARGETS.values(), ids=TARGETS)
def test_a_chip_has_the_published_limits(chip):
    kilobytes, ctas, threads, reserved = PUBLISHED[chip.capability]
    assert (chip.shared_bytes, chip.reserved_shared_bytes) == (1024 * kilobytes - reserved, reserved)
    assert (chip.resident_ctas, 32 * chip.resident_warps) == (ctas, threads)


def test_occupancy_agrees_with_nvidias_calculator(tmp_path):
    headers = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/include/cuda_occupancy.h")]
    if not (headers and shutil.which("g++")):
        pytest.skip("needs g++, and cuda_occupancy.h from nvidia-cuda-runtime")
    command = ["g++", f"-I{headers[0].parent}", "-o", tmp_path / "calculator", "-x", "c++", "-"]
    subprocess.run(command, input=CALCULATOR, text=True, check=True)
    shared = [0, 1, 2049, 3100, 5376, 9000, 20480, 32768, 33025, 49152, 50177, 65536, 101376, 115713, 166912, 232448]
    sizes = [32, 96, 128, 160, 288, 384, 640, target.MAX_THREADS], [16, 33, 64, 80, 129, 168, 255], shared
    cases = [case for case in itertools.product(TARGETS.values(), *sizes) if case[-1] <= case[0].shared_bytes]

    def line(chip, *kernel):
        kilobytes, _, threads, reserved = PUBLISHED[chip.capability]
        return " ".join(map(str, (*chip.capability, 1024 * kilobytes, threads, reserved, *kernel)))

    answers = subprocess.check_output(tmp_path / "calculator", input="\n".join(line(*c) for c in cases), text=True)
    pairs = zip(cases, map(int, answers.split()), strict=True)
    assert [(case[0].name, *case[1:], ctas) for case, ctas in pairs if occupancy(*case).ctas != ctas] == []


@pytest.mark.skipif(not toolkit.find("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("chip", TARGETS.values(), ids=TARGETS)
def test_ptxas_takes_a_chips_version_of_ptx_and_its_static_shared_memory(chip):
    ptx = """
    .version {}.{}
    .target {}
    .address_size 64
    .visible .entry k() {{ .shared .b8 bytes[{}]; st.volatile.shared.u8 [bytes], 0; ret; }}
    """
    assert toolkit.assemble(ptx.format(*chip.ptx_version, chip.name, target.STATIC_SHARED_BYTES), chip.name).cubin


def test_each_version_of_ptx_asks_for_the_cuda_that_nvidia_names():
    utils = pytest.importorskip("cuda.bindings.utils")
    features = FP8_PTX_VERSION, target.VECTOR_ATOMICS_PTX_VERSION
    versions = {"{}.{}".format(*found) for found in (*features, *(t.ptx_version for t in TARGETS.values()))}
    needed = {version: utils.get_minimal_required_cuda_ver_from_ptx_ver(version) for version in versions}
    assert {version: cuda for version, (cuda, _) in FIRST_DRIVERS.items()} == needed
