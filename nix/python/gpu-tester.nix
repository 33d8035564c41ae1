# Tests the Python packages of one build on this machine's GPUs.
{
  lib,
  callPackage,
  ferry,
}:
callPackage ../gpu-check.nix { } {
  name = "ferry-gpu-test-python";
  runtimeInputs = [ (callPackage ./run-tests.nix { inherit ferry; }) ];
  # FSDP needs a process group over NCCL.
  text = ''
    ferry-pytest 3 --device=cuda -k 'not test_layer_training' ${
      lib.optionalString (ferry.libfabricDir != null) "--fabric"
    }
    ferry-pytest 2 --device=cuda --backend=nccl -k test_layer_training
  '';
  meta.description = "Run ferry's Python tests on the GPUs; fails without one";
}
