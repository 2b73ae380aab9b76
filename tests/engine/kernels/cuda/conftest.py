import os

if os.environ.get("TRITON_INTERPRET") == "1":
    from tests.engine.kernels.cuda.interpreter import quicken

    quicken()
