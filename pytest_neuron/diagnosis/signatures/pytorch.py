"""PyTorch: loading, TorchScript, memory and torch.distributed."""

from pytest_neuron.diagnosis.signatures.rows import BROAD, ECHO, LIKELY, SURE, Program, lines, row

_NOT_TORCHSCRIPT = (
    "The handler wants TorchScript, and this file may be a plain checkpoint. Save it with "
    "torch.jit.save, or load it with torch.load."
)
_NEURON_NOT_IMPORTED = (
    "PyTorch doesn't know Neuron's operators. Import torch_neuronx (torch_neuron on inf1) before "
    "the model is loaded, in an image that has it."
)
_WEIGHTS_ONLY = (
    "Since 2.6, torch.load refuses pickled objects. Save the weights alone, or pass "
    "weights_only=False if you trust the file."
)

# fmt: off
_ROWS = (
    row("model-corrupt", SURE, """
        failed finding central directory
        pytorchstreamreader failed reading zip archive
        pytorchstreamreader failed reading file
        invalid magic number; corrupt file
        the file might be corrupted
    """),
    row("model-corrupt", LIKELY, """
        unpicklingerror: invalid load key
        pickle data was truncated
        weightsunpickler error: unsupported operand 118
    """),
    row("model-corrupt", LIKELY, """
        eoferror
        oserror: [errno 22]
    """, below=r"torch/serialization\.py"),
    row("model-not-found", LIKELY, """
        the provided filename*does not exist
        the provided filename*is a directory
        no such file or directory*model.pt
    """),
    row("model-not-found", LIKELY, "no such file or directory", raised_in=r"torch/serialization"),
    row("invalid-arguments", LIKELY, """
        failed locating file constants.pkl
        ensure model is saved using torchscript
    """, remedy=_NOT_TORCHSCRIPT),
    row("missing-dependency", LIKELY, """
        unknown builtin op: neuron
        unknown type name '__torch__.torch.classes.neuron
        '_opnamespace' 'neuron' object has no attribute
        tried to instantiate class 'neuron.
    """, remedy=_NEURON_NOT_IMPORTED),
    row("missing-dependency", BROAD, """
        unknown builtin op:
        unknown type name '__torch__.torch.classes
        no working c++ compiler found
        failed to find c compiler
        python.h: no such file
    """),
    row("library-version-mismatch", LIKELY, """
        operator torchvision::nms does not exist
        attempted to read a pytorch file with version
        version_number <= kmaxsupportedfileformatversion
        '_opnamespace'*object has no attribute
        couldn't load custom c++ ops
        infer_schema(func)*has unsupported type
        runtimeerror: numpy is not available
    """),
    row("library-version-mismatch", BROAD, """
        weights only load failed
        cannot use ``weights_only=true`` with
    """, remedy=_WEIGHTS_ONLY),
    row("host-out-of-memory", SURE, """
        defaultcpuallocator*allocate memory
        defaultcpuallocator: not enough memory
    """),
    row("device-out-of-memory", SURE, """
        torch.outofmemoryerror
        torch.cuda.outofmemoryerror
    """),
    row("disk-full", LIKELY, "pytorchstreamwriter failed writing file"),
    row("shm-too-small", SURE, """
        unable to write to file </torch_
        unable to allocate shared memory
        error while creating shared memory segment
        insufficient shared memory
        out of shared memory
    """),
    row("port-in-use", LIKELY, "server socket has failed to listen on any local network address"),
    row("collectives-init-failure", BROAD, """
        error initializing torch.distributed using
        gloo*unable to find address for
        gloo*unable to find interface for
        gloo*cannot resolve*to a (local) address
        gloo*ifa != nullptr
        no rendezvous handler for
    """),
    row("collectives-init-failure", ECHO, """
        distnetworkerror
        diststoreerror
        distbackenderror
        client socket has timed out
        client socket has failed to connect to any
        timed out*waiting for clients
        timed out initializing process group
        wait timeout after*keys:
        runtimeerror: socket timeout
        rendezvous*timed out
        rendezvoustimeouterror
        rendezvousconnectionerror
        gloo*connection closed by peer
        gloo*connection reset by peer
        gloo*connection refused
        gloo*timed out
        connectfullmesh failed
        nccl error
    """),
)

PROGRAM = Program(
    _ROWS,
    # A frame of a C++ backtrace.
    harmless=(r"frame #1+: ",),
    wrappers=lines(r"""
        ChildFailedError
        ProcessRaisedException
    """),
)
# fmt: on
