"""The blocks that no test runs as they stand: the page, words of the block, and why.

The real command line still has to accept each `covey` command in them.
"""

_DIAGRAM = "a diagram"
_OUTLINE = "a message's outline; tests/devices/test_training.py speaks the protocol from Node.js"
_SYSTEMD = "needs systemd"
_GPUS = "asks for GPUs; in tests/elastic, test_nodes.py launches on nodes, and test_scripts.py on one machine"

EXCUSED = [
    ("architecture.md", "warm parent", _DIAGRAM),
    ("commands.md", "covey doctor", "a made-up coordinator; tests/cli/test_doctor.py checks a real one"),
    ("deploy.md", "useradd", "changes the machine, as root"),
    ("deploy.md", "enable --now covey-server", _SYSTEMD),
    ("deploy.md", "https_proxy=", "a file of variables, with made-up values"),
    ("deploy.md", "enable --now covey-node", _SYSTEMD),
    ("deploy.md", "covey new digits", "tests/deployment/test_same_bytes.py runs these two on the nodes of `covey up`"),
    ("device-protocol.md", "POST /v1/devices ", _OUTLINE),
    ("device-protocol.md", "/check-ins", _OUTLINE),
    ("device-protocol.md", "/assignments", _OUTLINE),
    ("device-protocol.md", "/report", _OUTLINE),
    ("device-protocol.md", "/failure", _OUTLINE),
    ("device-protocol.md", "Covey-Signature", _OUTLINE),
    ("device-protocol.md", "/attestations", _OUTLINE),
    ("device-protocol.md", "PASS = ", _OUTLINE),
    ("devices.md", "--dir kitchen", "waits for 100 devices; tests/devices/test_training.py trains on a few"),
    ("devices.md", "[Timer]", _SYSTEMD),
    ("devices.md", "--tpm-root", "a made-up measurement; tests/devices/test_attestation.py takes one from a TPM"),
    ("flower.md", "my-flower-app", "the reader's own app; tests/flower/test_apps.py gives others a --run-config"),
    ("flower.md", "min-clients", "a part of the reader's own file; tests/flower/test_faults.py gives it to an app"),
    ("frameworks.md", "--template pytorch", "tests/test_templates.py makes and trains each template"),
    ("jobs.md", "--image", "a made-up image, and a GPU; tests/jobs/test_kinds.py submits all three kinds"),
    ("launch.md", "--nnodes", _GPUS),
    ("performance.md", "make bench", "takes most of an hour"),
    ("reliability.md", "make chaos", "takes a quarter of an hour; tests/chaos runs a short form"),
    ("runtimes.md", "COVEY_REGISTRY", "takes minutes; tests/runtimes/test_images.py does it all for a small image"),
    ("scaling.md", "--engine ray", "a made-up cluster; tests/engines/test_ray.py starts one"),
    ("scaling.md", "--engine slurm", "a made-up cluster; tests/engines/test_slurm.py starts one"),
    ("scaling.md", "podman build", "a made-up registry; tests/engines/test_kubernetes.py starts a cluster"),
    ("security.md", "ssh-keygen", "on several machines; tests/deployment/test_isolation.py signs and trusts on one"),
    ("security.md", "--task-socket", "needs two users; tests/deployment/test_isolation.py hides the folder instead"),
    ("start.md", "pip install .", "tests/test_install.py installs a wheel and a git URL, and .ci/run the folder"),
    ("torchrun.md", "torchrun --nproc", "tests/elastic/training/test_scripts.py launches a plain torchrun script"),
    ("torchrun.md", "--gpus 4", _GPUS),
    ("torchrun.md", "--node-rank", "on several machines; tests/elastic/launcher/rendezvous/ runs both forms"),
    ("tracking.md", "--mlflow", "a made-up server and job; tests/jobs/test_tracking.py starts both"),
]
