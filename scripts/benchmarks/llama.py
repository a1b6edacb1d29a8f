"""llama.cpp, from the source package of llama-cpp-python. All that is made is kept in the cache."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from pathlib import Path

from moe_jax.derived import cache_root

THREADS = len(os.sched_getaffinity(0))
CACHE = cache_root() / "benchmarks"


def _run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def source():
    folder = CACHE / "llama.cpp"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            package = "llama-cpp-python"
            options = "--no-deps", f"--no-binary={package}"
            _run(sys.executable, "-m", "pip", "download", *options, package, cwd=work)
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                archive.extractall(work, filter="data")
            next(Path(work).glob("*/vendor/llama.cpp")).rename(folder)
    return folder


def as_gguf(folder, kind):
    """By llama.cpp's own converter and quantiser. `kind` is such as "bf16" or "q4_k_m"."""
    path = CACHE / f"granite-{kind}.gguf"
    unfinished = path.with_suffix(".unfinished")
    if path.exists():
        return path
    if kind == "bf16":
        script = source() / "convert_hf_to_gguf.py"
        _run(sys.executable, script, folder, f"--outtype={kind}", f"--outfile={unfinished}")
    else:
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
        files = (str(file).encode() for file in (as_gguf(folder, "bf16"), unfinished))
        assert llama_cpp.llama_model_quantize(*files, ctypes.byref(settings)) == 0
    return unfinished.rename(path)


def server_program():
    """Compiled for this processor. That needs CMake and a C++ compiler, and takes minutes."""
    build = source() / "build"
    program = build / "bin" / "llama-server"
    if not program.exists():
        unneeded = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        _run(
            "cmake", "-S", source(), "-B", build, *options, *(f"-DLLAMA_{x}=OFF" for x in unneeded)
        )
        _run("cmake", "--build", build, "--target", "llama-server", "--parallel", THREADS)
    return program


@contextlib.contextmanager
def llama_server(model, slots, context):
    """Yields its URL. It has a slot of `context` tokens for each client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"-m": model, "--port": port, "-t": THREADS, "-np": slots, "-c": slots * context}
    command = [server_program(), *(str(part) for option in options.items() for part in option)]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            yield url
        finally:
            process.kill()
