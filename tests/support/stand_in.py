"""The environment in which programs use the stand-ins for CUDA and NCCL."""

from support.processes import BUILD

FOLDER = BUILD / "tests/stand_in"
ON_STAND_IN = {
    "CONTRACT_BACKEND": "nccl",
    "CONVENE_CUDART": next(FOLDER.glob("libcudart.so.[0-9][0-9]")),
    "CONVENE_NCCL": FOLDER / "libnccl.so.2",
}
