"""Failures that frameworks, launchers and the operating system report in words of their own.

Patterns are matched against a line in lower case, in order, and the first to match decides. Failures that have a
cure bring their own patterns, from cures.ini.
"""

import re
from dataclasses import dataclass

from gpudoctor.evidence.cures import cure_table
from gpudoctor.evidence.log.events import Role
from gpudoctor.evidence.outcome import Outcome


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    outcome: Outcome
    role: Role
    sticky: bool | None


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


def _rule(outcome: Outcome, *patterns: str, role: Role = "failure", sticky: bool | None = None) -> Rule:
    return Rule(_any_of(*patterns), outcome, role, sticky)


_STATUS = r"cu(?:blas|dnn|sparse|solver|rand|tensor)_status_"
_OTHER_VERSION = r"(?:compiled|built|linked) against (?:lib)?(?:cu|nv|nccl)\w{0,16} [\d.]+,? but"
_DIED = r"(?:exit ?code|return ?code|exited with(?: exit)? (?:code|status)|exit status)\W{1,6}?"
_NOT_ZERO = r"(?:code|status)[ :=]+-?(?![45]\d\d\b)[1-9]"  # nor an HTTP status
_BY_SIGNAL = r"(?:exited|terminated|killed|died|shutdown) (?:on|by|with|due to) signal:? "

# Unless it raises this, ONNX Runtime goes on without the GPU.
NO_PROVIDER = _any_of(r"libonnxruntime_providers_\w+\.so with error")
SIGNALS = {"hangup": 1, "sighup": 1, "aborted": 6, "killed": 9, "sigkill": 9, "terminated": 15, "sigterm": 15}
EXIT_STATUS = _any_of(
    rf"(?:{_DIED}|with (?:exit )?code:? )(?P<status>-?\d{{1,3}})\b",
    rf"(?:{_BY_SIGNAL}|got signal:? |received (?=\d+ death))(?P<signal>\d\d?)\b",
    rf"(?:^|\btasks? [\d,-]+: |: +\d+ |interrupt: |\b(?=sig))(?P<name>{'|'.join(SIGNALS)})\b",  # a shell, srun, vLLM
)
COLLECTIVE = _any_of(
    r"seqnum=(?P<number>\d{1,12}), optype=(?!send|recv|coalesced)(?P<kind>\w+)(?:, numelin=(?P<size>\d{1,15}))?",
    r"last enqueued (?:nccl )?work: (?P<finished>\d{1,12}), last completed (?:nccl )?work: (?P=finished)\b",
)
# These exceptions only say that a child failed.
RELAYS = frozenset(
    ("CalledProcessError", "ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "BrokenProcessPool")
)
# torch's data loaders and replicas, TorchScript and Ray raise one of these with the real traceback in its message.
WRAPPER = re.compile(
    r"[\w.]+: Caught \w+ in .{0,80}\.$|[\w.]*RayTaskError\(|.{0,200} failed in the TorchScript interpreter\.$"
)

# These come before the CUDA error table, whose texts they may contain.
OVERRIDING_RULES = (
    _rule(Outcome.LAUNCH_ERROR, r"out of resource: |no valid triton configs(?!.*ptxas)", sticky=False),
    _rule(Outcome.OUT_OF_MEMORY, r"cuda out of memory\. tried to allocate", sticky=False),
    _rule(
        Outcome.ILLEGAL_ACCESS,
        r"cuda.exception(?::|_\d+,) [\w ]{0,20}(?:(?:illegal|misaligned|out.of.range|invalid) address|mmu fault)",
        r"detected an exception of type cudbg_exception_\w{0,30}(?:address|mmu)|^memory access fault by gpu",
        r"\bnvgpu: .{0,120}\[err\].{0,40}\bmmu fault\b",  # Jetson's driver has no Xids
        sticky=True,
    ),
    _rule(
        Outcome.DEVICE_ASSERT,
        r"cudbg_exception_warp_assert|cuda_exception_\d+, warp assert",
        r"^error: \S{1,300}:\d+ assertion `.{0,300}` failed",  # Paddle prints this from a kernel, then traps
        sticky=True,
    ),
    _rule(Outcome.CONTEXT_CORRUPTION, r"exception of type cudbg_exception_|signal cuda_exception_\d", sticky=True),
)

RULES = (
    *(
        _rule(entry.outcome, *entry.signs, role=entry.role, sticky=False if entry.cure.origin == "GPU memory" else None)
        for entry in cure_table().values()
        if entry.outcome
    ),
    _rule(
        Outcome.OUT_OF_MEMORY,
        r"(?:cuda|gpu|hip|device)\W{1,3}(?:ran |is )?out of memory|no executable batch size found",
        r"outofmemoryerror: |(?:^|(?:exception|error)[ _]type\W{1,6})[\w.]+outofmemoryerror\W{0,3}$",
        r"allocation on device \d+ would exceed allowed memory",  # torch's cudaMallocAsync back end
        r"out of memory (?:allocating|while trying|error on gpu|trying to allocate)|resourceexhaustederror\b",
        r"(?:failed|unable) to (?:allocate (?:cuda\d*|memory for requested) buffer|cuda (?:host )?[cm]alloc)",
        r"cu(?:da)?(?:malloc|memalloc)\w* failed|error code \d+: outofmemory",
        sticky=False,
    ),
    _rule(
        Outcome.OUT_OF_MEMORY, r"std::bad_alloc|^(?:[\w.]+\.)?memoryerror\b|^(?:fatal |runtime)?error: out of memory"
    ),
    _rule(Outcome.LAUNCH_ERROR, r"uses too much (?:shared|local) (?:data|memory)|shared memory size lim", sticky=False),
    _rule(Outcome.OUT_OF_MEMORY, rf"{_STATUS}\w{{0,30}}alloc(?:ation)?_failed|cufft_alloc_failed", role="library"),
    _rule(
        Outcome.ENVIRONMENT,
        NO_PROVIDER.pattern,
        r"failed to initialize nvml|nvrm: (?:none of the nvidia [\w ]{1,30} initialized|no nvidia [\w ]{1,30} found)",
        r"nvrtc: error: failed to (?:load|open)|nvrtc_error_builtin_operation_failure",
        r"nvidia-container-cli(?:\.real)?: (?:\w+ ){0,2}error",
        r"cuda (?:driver initialization|setup) failed|error at driver init|\b0 active drivers",
        rf"{_STATUS}(?:arch|version)_mismatch|dnn library is not found|libnvvm cannot be found",
        rf"error code \d+: .{{0,40}}{_OTHER_VERSION}",  # TensorRT only warns of a mismatch that it can live with
        r"unable to initialize backend 'cuda'|backend 'cuda' failed to initialize|unknown backend:? '?(?:gpu|cuda)",
        r"on a cuda device but torch\.cuda\.is_available\(\) is false",
        r"only supports? (?:ampere|hopper) gpus or newer|only supported on gpus with compute capability",
        r"check failed: \w{0,20}(?:cuda|gpu)_?(?:devices|s|count) > 0|failed to infer device type",
    ),
    _rule(
        Outcome.HANG,
        r"watchdog caught collective operation timeout|ran for \d+ milliseconds before timing out",
        r"watchdog got stuck|watchdog timeout(?: \(|!|\.?$)|heartbeat monitor timed out|to pass monitoredbarrier",
        r"timed out (?:waiting \d+ ?ms for (?:send|recv)|initializing process group|after \d+ seconds waiting for)",
        r"(?:store->get\(.{0,60}got error|diststoreerror): (?:socket |wait )timeout|hang detected",
        r"(?:engine iteration|rpc call to \w+|barrier) timed out|termination timeout for .{0,300}exceeded",
        r"^timeout \(\d+:\d\d:\d\d[.\d]*\)!|\+{5} timeout \+{5}|failed: timeout (?:\(?>|after)",
        r"due to a collective timeout|deepep\W.{0,30}timeout(?![=:] ?\d|.*value = 0\))",
        r"detected (?:a )?hang\b|is stalled for longer than",
    ),
    _rule(Outcome.HANG, r"deepep timeout check failed", role="peer"),  # a thread whose own peer did arrive
    _rule(
        Outcome.HANG,
        r"no available shared memory broadcast block found|waiting in store based barrier",
        r"this thread has been waiting for .{0,600}may be stuck",  # XLA
        role="handled",
    ),
    _rule(
        Outcome.ERROR,
        rf"{_STATUS}(?!success)\w|cufft_(?:exec_failed|internal_error)|unhandled ?cuda ?error",
        r"\bcu(?:blas|dnn|fft|sparse|solver)(?:lt)?(?: frontend)? (?:error|failure)\b"
        r"(?! logging|s?\W{1,3}(?:\d[.e]|0))",
        r"blas \w+ launch failed|failed to get convolution algorithm|dnn library initialization failed",
        r"unable to find (?:an engine|a valid cudnn algorithm)|failed (?:creating|to create) cuda context",
        r"^cuda (?:runtime |driver )?(?:error|failure): (?!0\b|no error|none|success|cudasuccess)\w",
        r"\.cuh?:\d+: cuda error$|error code \d+: (?:cask|myelin|cuda|cudnn|cublas)\b",  # llama.cpp, TensorRT
        r"internal error \(could not find any implementation",  # TensorRT has skipped each tactic, and said why
        role="library",
    ),
    _rule(
        Outcome.ERROR,
        r"connection closed by (?:remote )?peer|gloo.{0,200}(?:connection reset|read error|broken pipe)",
        r"nccl(?:remote|system|internal)error|nccl (?:error|failure)|nccl communicator was aborted",
        r"nccl warn net/\w+.{0,40}(?:got completion|completed with error)",
        r"distnetworkerror|rendezvous(?:connection|closed)error|remote process exited or there was a network error",
        role="peer",
    ),
    _rule(
        Outcome.CRASH,
        r"segmentation fault|segfault (?:at|encountered)|\bbus error\b(?!: severity)",
        r"^traps: \S+ (?:general protection|trap invalid opcode)|^bug: (?:kernel null pointer|unable to handle)",
        r"(?:illegal instruction|floating point exception)(?: +\(core dump(?:ed)?\)|$)",
        r"(?:signal|received|with|by|caught|died of)[\w :(<.']{0,24}\bsig(?:segv|bus|ill|fpe|kill)\b",
        r"\bsig(?:segv|bus|ill|fpe)(?: received|: | \(@)",
        rf"(?:{_DIED}-|{_BY_SIGNAL})(?:4|7|8|9|11)\b|{_DIED}13[25679]\b",
        r"^killed$|: +\d+ killed\b|(?:killed by signal|task \d+): killed|signal 9 \(killed\)",
        r"(?:free|malloc|realloc|munmap_chunk|malloc_consolidate)\(\): (?:invalid|double|corrupt|unaligned|memory)",
        r"double free or corruption|corrupted (?:size vs|double-linked)|stack smashing detected|addresssanitizer: ",
        rf"{_DIED}(?:-10737\d{{5}}|32212\d{{5}}|0xc0000(?:005|01d|0fd|374|409))\b",  # Windows' fatal statuses
        r"windows fatal exception: (?!code 0x)|fatal python error: (?!aborted)",
        r"node down: not properly terminated|worker '?gw\d+'? crashed",  # pytest-xdist
        r":\d+: .{0,600}assertion [`'].{0,600}' failed|llvm error: ",
        r"ggml_assert(?:\(.{0,300}failed|: \S{1,300}:\d+: )",
    ),
    _rule(
        Outcome.CRASH,
        r"terminate called|^what\(\): |a worker died or was killed|worker exit type: system_error",
        r"(?:^|task \d+: )(?:aborted|sigabrt)$|aborted +\(core dumped\)|(?:python error:|signal:?) (?:6 \()?aborted",
        rf"(?:signal|received|with|by)[\w :(<.']{{0,24}}\bsigabrt\b|\bsigabrt received|{_DIED}(?:-6|134)\b",
        r"^(?:\S{1,300}[:(]\d+\)?: )?check failed: |:\d+: fatal error$| in ggml_abort \(|^\*+ check failure",
        r"signalexception: .{0,40}got signal: (?:1|15)\b|received (?:1|15|\S*sig(?:hup|term)) death",
        r"^keyboardinterrupt: terminated$",  # a handler of SIGTERM raises this, as vLLM's does
        role="ending",
    ),
    _rule(
        Outcome.ERROR,
        r"childfailederror|processraisedexception|processexitedexception|signalexception|enginedeaderror",
        r"checkpointexception ranks:",  # each rank's own traceback follows
        r"^ray\.exceptions\.actorunavailableerror",
        r"engine core initialization failed|received sigquit from a child|exited unexpectedly|died unexpectedly",
        r"pid \d+ died, exit code: -15",
        r"exiting due to [\w ]{0,30}error|^keyboardinterrupt|^systemexit|called mpi_abort|mpi_abort was invoked",
        rf"(?:process (?:completed|finished)|exit(?:ed|s|ing)|failed) with (?:exit |return )?{_NOT_ZERO}",
        rf"(?:^(?=exitcode)|failed \(|terminated: )exit ?{_NOT_ZERO}|srun: error: .{{0,200}}: terminated",
        r"^(?:this |the )?(?:job|process)(?: `.{1,200}`)? (?:was killed|terminated (?:for|with an error))",
        r"mpirun (?:detected that one or more processes exited|was unable to)|exited on signal \d",
        r"^failed \S+::|^=+ .{0,80}\b[1-9]\d* failed|^\[  failed  \]|^failed \((?:failures|errors)=",
        r"^make(?:\[\d+\])?: \*\*\* |ninja: build stopped|\*\*\* (?:job|step) .{0,100}cancelled at",
        r"^&&&& failed|out of bounds values : \d+ failed|^result = fail|^\d+% tests passed, [1-9]|crashloopbackoff",
        role="ending",
    ),
    _rule(
        Outcome.ERROR,
        r"^thread '.{0,80}panicked at|^panic: |^\S{1,300}(?::\d+:\d+|\(\d+\)): (?:fatal )?error: ",
        r"^error: (?:no such option|got unexpected extra|missing (?:option|argument) '|invalid value for ')",  # click
        r"^\S{1,300}: error: (?:unrecognized arguments|the following arguments are|argument -)",  # argparse
    ),
)

_GPU_PART = (
    r"(?<![/\\\w.-])(?:gpus?|nvidia|nvcc|ptxas|(?:lib)?(?:cuda(?:rt)?|cudnn|cublas|nccl|nvrtc|nvvm|nvml|nvcuvid))"
    r"(?![/\\\w]|:\d)"
)
_WAITERS = r"\b(?:collective|barrier|all_?reduce|nccl|gloo|c10d|rendezvous|ranks?|workers?|kernel|watchdog|heartbeat)\b"

# Too loose to show that anything failed. These only sort a line that is already known to be a failure.
TOPIC_RULES = (
    _rule(Outcome.HARDWARE, r"pcie bus error: severity=uncorrect\w+ \(fatal\)"),
    _rule(
        Outcome.LAUNCH_ERROR,
        r"(?:shared memory|smem|threads per block|grid (?:size|dim\w*))\b[^.]{0,60}(?:exceed|too (?:large|big))",
        r"exceeds?\b[^.]{0,40}(?:shared memory|threads per block|grid (?:size|dim))",
        sticky=False,
    ),
    _rule(
        Outcome.OUT_OF_MEMORY,
        r"\bout of (?!shared)(?:\w+ )?(?:memory|vram)|(?<![\w/.-])(?<!\bno )oom(?![\w/.-])",
        r"\b(?:not enough|insufficient|no enough) (?!shared)(?:\w+ ){0,2}(?:memory|vram|ram)\b",
        r"(?:failed to|unable to|cannot|can't|could not|couldn't) allocate\b"
        r"[^.]{0,60}(?:memory|buffer|bytes|\d ?[kmgt]i?b|\d\.\d)",
        r"requires more \w+ memory|(?:memory|buffer) allocation fail",
    ),
    _rule(
        Outcome.ENVIRONMENT,
        rf"{_GPU_PART}(?:(?!\b(?:but|file|config\w*|key|option|argument)\b)[^.]){{0,40}}"
        r"\b(?:(?:not|cannot|can't|isn't) (?:be )?(?:available|found|installed|detected|loaded|enabled)"
        r"|unavailable|too old|version mismatch|is required)",
        rf"\b(?:no|(?:could not|cannot|can't|(?:unable|failed) to) (?:\w+ )?(?:find|detect|locate|load)) "
        rf"(?:[\w-]+ ){{0,2}}{_GPU_PART}(?! (?:are|is|was) requested)",
        r"(?:unsupported|requires?|minimum|not support\w*)\b[^.]{0,50}(?:compute|cuda|device) capability",
        r"(?:nvvm|cudart|nvrtc|cublas|cudnn|cufft|nvcuda)\w*\.dll",
        _OTHER_VERSION,
        r"no such file or directory: '(?:[^']{0,200}/)?(?:nvcc|ptxas|nvidia-smi)'",
    ),
    _rule(
        Outcome.HANG,
        rf"{_WAITERS}[^.]{{0,60}}timed out|timed out\b[^.]{{0,60}}{_WAITERS}|^\S*timeout\w*: .{{0,80}}{_WAITERS}",
        r"^\S+ (?:socket|wait) timeout|client socket has timed out|rendezvoustimeouterror|\bdeadlock(?:ed| detected)",
        r"\bno heartbeat",
    ),
)
# A download's timeout or a missing file's name may hold any word.
OFF_TOPIC = _any_of(r"https?connectionpool|\[errno 2\] (?!.*(?:nvcc|ptxas|nvidia-smi)'$)")
# The text of these exceptions quotes names from the program, which say nothing of the topic.
SLIPS = frozenset({"AttributeError", "KeyError", "NameError", "SyntaxError", "TypeError", "ModuleNotFoundError"})

# An error in a program's own words: it is labelled as one, or says that something could not be done.
ERROR_LABEL = _any_of(
    r"[^#\"']{0,60}?\b(?:error|fatal|critical|panic|abort)"
    r"(?: ?!| code\W{1,4}[1-9]| *[:\]~]+ *(?![ :]|[-+]?[\d.]+(?:$|[^\d.:])|n(?:one|ull|an)\b|no(?: error|\W*$)|false))",
)
_SHELL_ERROR = r"^\S+: (?:line )?\d+: .{1,300}: (?:(?:command )?not found|permission denied|no such file or directory)$"
FAILURE_WORDS = _any_of(
    _SHELL_ERROR,
    r"(?<![\w/.=-])(?<!\b0 )(?:failed|aborted|aborting|crashed)(?![\w/=-]|\W{1,3}0\b|\.\w)",
    r"(?:^|[:\]] )(?:could ?n[o']t|can ?not|can't|unable to|error (?:[a-z]+ing|while|in|on|at|from))\b",
    r"\berror (?:has )?occurred|\b(?:encountered|due to) (?:an? )?(?:\w+ )?error\b",
    r"\(\): (?:cl_(?!success)|\w+_error_)\w+$",  # a call and its status
)
HEADING = _any_of(r"caused by:|(?:fatal )?error:")  # the error is on the next line
# Programs do without these, so an error about one is only quoted.
SIDE_ISSUE = _any_of(
    _SHELL_ERROR,
    r"telemetry|metrics|statistics|profil|cupti|wandb|tensorboard|upload|\bcache\b|\bcard\b|optional|plugin|\bfont|\bpip\b",
    r"nccl warn|=corrected|\b\d+ (?:out )?of \d+\b|non.?(?:fatal|critical)|\bignor",
    r"caught was|\d: runtime error|-critical \*",  # xFormers, UBSan, GLib
)
# An error that says that the job itself failed: not "model cache" or "telemetry server", nor "1 of 500 images".
_WHOLE_JOB = r"(?:model|engine|server|container|job|training|inference|execut\w+|runner|simulation|(?:\w+ )?context)"
_CLAUSE = r"(?:^|[:.,;!=\])\"-] ?)(?:the |llama |llm )?"
_REASON = r"(?:\W*$|[:.,;!\"]| [('\"/]| (?:due to|because|with|after|unexpectedly|at|to (?:start|load|init\w*))\b)"
GIVES_UP = _any_of(
    rf"(?:failed|unable) to (?:start|load|build|create|run|init\w*) (?:the |all )?{_WHOLE_JOB}s?"
    rf"(?:{_REASON}| from (?:model|file|['\"/])| on rank)",
    rf"{_CLAUSE}(?:{_WHOLE_JOB} ?){{1,2}}(?:\d+ |core |process |build |creation |set ?up |loading |init\w* )?"
    rf"(?:has |was )?(?:failed|terminated|crashed|aborted|died){_REASON}",
    r"^\W*fatal\b|(?:^|[:.,;!-] ?)(?:aborting|exiting|giving up)\W*$",
    r"^(?:ptxas|nvcc|nvlink)\b.{0,320}(?:fatal|error) +: ",  # autotuners print these too, and try the next candidate
)
# One that gives up and has no reason of its own: it ends on what could not be had, or on that thing's path.
BARE_REFUSAL = _any_of(rf"(?:failed|unable) to \w+ (?:the |all )?(?P<thing>{_WHOLE_JOB})s?(?: '[^']*')?\W*$")
SERVING = _any_of(
    r"startup complete|(?:(?:running|listening|serving) (?:on|at)|go to:) (?:local url: +)?(?:http|port|[\d.]+:\d)"
)
PROGRESS = _any_of(
    r"\b(?:step|epoch|iter(?:ation)?|batch)\b\W{0,3}\d|\bloss\W{1,4}\d|(?:\"|http/1\.1) 200\b|throughput: [1-9]"
)
_COMPLETED = _any_of(
    r"(?:training|run|evaluation) (?:is |has )?(?:complete|finished|done)|(?:completed|finished) successfully",
    r"finished training|\bsaved (?:final )?model|model (?:saved|written)",
)
FINISHED = _any_of(_COMPLETED.pattern, r"^(?:all )?(?:done|finished)\b")
# Only what a job says once, at its very end. It saves models and finishes evaluations on the way too.
ALL_WORK_DONE = _any_of(
    r"training (?:is |has )?(?:complete|finished|done)|finished training|fit` stopped: .{0,40}reached",
    r"\b(?P<count>\d+)/(?P=count) (?:epochs|iterations) complete",
)
# What may follow an error: proof that it was survived, a hint that it was, and what a dying program prints too.
SIGN_OF_LIFE = _any_of(
    *(each.pattern for each in (PROGRESS, _COMPLETED, SERVING)),
    r"\b(?:running|listening|serving) on\b|^&&&& passed|(?<!not )\bsuccessfully\b|\b100%|\d ?(?:it|tokens?)/s",
    r"\(triggered int",  # the end of a warning of torch's
)
NEW_WORK = _any_of(r"\W*(?:(?:down)?load|us|start|runn|process|sav|writ|compil|finish)(?:ing|ed)\b(?!:)|wrote|done")
WINDING_DOWN = _any_of(r"shut|clean|exit|stop|clos|terminat|kill|releas|unload|destroy|abort|fail|error")
NATIVE_FRAME = _any_of(r"(?:frame )?#?\d+:? +(?:0x[0-9a-f]{4}|\S+::)|at \S+[(:]|@ +0x|\S+\(\S*\+0x")

# Advice that torch adds below a CUDA error, and that ends up on the error's line once newlines are lost.
APPENDED_ADVICE = "search for `cuda"
# That, or a list of what the cause might be, as Ray gives for a dead worker.
NOT_OWN_WORDS = _any_of(APPENDED_ADVICE, r"(?:potential root|common|possible) (?:causes|reasons)\b")

# Lines that sound like failures and are printed by runs that go on to finish.
HARMLESS = _any_of(
    r"not a failure|performance gains if more memory|unable to register cu\w+ factory",
    r"nccl info|metrics exporter agent|^compile with `torch_use_cuda_dsa|^\[hint: ",
    r"plan failed with a|warning.{0,40}cudnn_status_not_supported|tactic device request",
    r"(?:accepting|allowing) this combination",  # DeepSpeed, of two versions of CUDA
    r"could not load dynamic library|dlerror: |sending (?:process \d+ closing )?signal|via \d+, forcefully",
    r"failed to (?:create|load library .{0,80}) ?cudaexecutionprovider",
    r"fatal: (?:not a git repository|no names found|detected dubious ownership)",  # from a look-up of the version
    r"\b(?:passed|xfail|skipped)\b +(?:\[ *\d+%\]|\S+::)|::\S+ (?:passed|xfail|skipped)|^\[ +(?:run|ok) +\]|\.\.\. ok$",
)

# A real error, in words that say that the program carries on without what failed.
_RECOVERY = _any_of(
    r"ignoring this choice|error during autotuning|autotuning failed with|attempting to recover|for custom nodes: ",
    r"\bretry(?:ing)? (?:with|in|after|\d|\()|retrying\W*$|\btrying (?:again|batch size|with a|a smaller)",
    r"\btrying (?:another|the next|port)\b|[,;.] (?:using|(?:down|re)?loading|rebuilding) [^.]{1,60} instead\b",
    r"\bfall(?:ing|s)? ?back to|\b(?:continuing|proceeding) (?:with|on|anyway)|will (?:be ignored|continue)",
    r"inference will be launched without",  # trtexec, of a graph that it could not capture
    r"\bskipping (?:this |the |bad |corrupt\w* )?(?:batch|sample|step|file|config|tactic)|\bskipping\W*$",
    r"\b(?:reducing|halving|decreasing|lowering) (?:the )?(?:micro.?)?batch.size (?:to|from|and)|autobatch: using ",
    r"failed to allocate .{0,60}from device|failed to alloc \d+ bytes on host",  # TensorFlow then asks for less
    r"failed call to cuinit|ggml_cuda_init: failed|failed to allocate .{0,30}of pinned memory",
)
# An exception's own text often names a remedy that nobody took, so only a clause that announces one is believed.
_ANNOUNCED_FALL_BACK = re.compile(
    r"(?:[,;.!] |\w \(| - )(?:so |now )?"
    r"(?:(?:falling|will fall) ?back (?:to|on)|(?:continuing|proceeding) with(?:out)?|using [^.]{1,60} instead)\b"
    r"(?!.*\b(?:not|cannot|can't|fail\w*|disabled|forbidden|impossible|unsupported|would|requires?)\b)"
)
_ADVICE = re.compile(r"\b(?:try|consider|please|by|recommend|suggest|you (?:can|could|may|should))\b[^.]{0,40}$")

# A line that starts like this, up to an error's name, is source code or a quotation.
QUOTATION = _any_of(
    r"^(?:#|//|/\*|\$ |\+ |>>> |\d+ +\|)|^[0-9a-f]{7,12} |^(?:tip|hint|note|todo|usage|q|a|regex|expected \w+):",
    r"^(?:raise|except|if|elif|assert|return|case|with|throw|def|class|echo|grep|import|from)\b(?!:)(?! fail)",
    r"\b(?:f?printf?|println|raises\w*|log(?:ger|ging)?\.\w+|startswith|search|match)\(",
    r"[=!]= *$|^[\w.]+ \+?= [\[({]?f?[\"'][^\"']*$|^[(\[][\"']$|^--[a-z]|--\w[\w-]*[ =][\"'][^\"']*$",
    r"^\* (?!\S*error: |cuda error)|\s//|(?:^| )::$",
    r"\b(?:prompt|generated text)['\"]?[:=] ?['\"]",
)

# The clause that leads up to an error's name, when a person or a program only speaks of it.
HEDGE = _any_of(
    r"\bif (?:you|an?|the|this|it|there|we|out)\b|\bin case\b|\b(?:when|should) you\b",
    r"\bto (?:avoid|prevent|fix|debug|catch|detect|reproduce)\b|\b(?:avoids?|prevents?|causes?|work ?arounds?) ",
    r"\b(?:may|might|can|could|would|will|to) (?:\w+ )?(?:lead|result|trigger|raise|hit|see|get|fail|be an?)\b",
    r"(?:^|[ (\[])(?:fix(?:e[sd])?|resolve[sd]|handles|expect(?:ing|s)|(?:test|check)(?:ing|s)? for) (?!fail)",
    r"\b(?:no|without|zero|never|not an?|no more|no longer)(?: [a-z]+){0,2} \W?$",
    r"\b(?:such as|for example|known issue|used to|previously)",
    r"\b(?:i|we)(?:'ve|'m| have| am)? (?:\w+ )?(?:wonder|thought|think|suspect|guess|saw|seen|had|read)",
    r"\b(?:what|why|how) (?:does|is|do|to|can)\b",
)

# What follows an error's name when it is the subject of a sentence, a counter at zero or an entry in a list.
SEQUEL = _any_of(
    r"[\w -]{1,60}?\b(?:errors? (?:are|can|may|usually)|(?:can|may) (?:be avoided|occur|happen)|(?:usually )?means)\b",
    r"[a-z_ -]{1,60}(?::|=|count:) ?(?:0|none|false|no)\W*$",
    r"\w+ += +\d+,?$",
)


def says_recovered(lowered: str) -> bool:
    return _is_stated(_RECOVERY.search(lowered), lowered)


def announces_fall_back(lowered: str) -> bool:
    return _is_stated(_ANNOUNCED_FALL_BACK.search(lowered), lowered)


def _is_stated(found: re.Match[str] | None, lowered: str) -> bool:
    return bool(found and not _ADVICE.search(lowered, max(0, found.start() - 60), found.start()))
