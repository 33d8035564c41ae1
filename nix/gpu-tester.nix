# Tests one build of the command on this machine's GPUs.
{
  callPackage,
  gnugrep,
  lib,

  ferry,
  testProgram,
}:
callPackage ./gpu-check.nix { } {
  name = "ferry-gpu-test";
  runtimeInputs = [
    ferry
    gnugrep
    testProgram
  ];
  text = ''
    ferry doctor
    ferry selftest --backend cuda "$@"
    ferry selftest --backend cuda --launch processes --ranks 4
    ferry selftest --backend cuda --launch processes --nodes 2,2 --network nccl
    ${lib.optionalString (
      ferry.libfabricDir != null
    ) "ferry selftest --backend cuda --launch processes --nodes 2,2 --network fabric"}

    if ! ferry-tests --ignored --list | grep ': test$' >/dev/null; then
      echo "ferry-tests has no GPU tests, so it would pass without running any." >&2
      exit 1
    fi
    ferry-tests --ignored --test-threads 1
  '';
  meta.description = "Run ferry's selftest and GPU tests; fails without a GPU";
}
