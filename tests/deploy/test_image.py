"""What can be tested of the Dockerfile with no container engine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.deploy.chart import CHART, ROOT, pod_of

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")


def test_the_install_step_works_on_the_build_context_alone(tmp_path):
    context, prefix = tmp_path / "context", tmp_path / "prefix"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, symlinks=True, ignore=lambda *_: ["__pycache__"])
        else:
            shutil.copy(ROOT / name, context)
    [step] = re.findall(r"^RUN (.+)", DOCKERFILE, re.MULTILINE)
    # The dependencies are those of this very environment, and would take a minute to install again.
    command = f"{step.replace('/opt/gpuplane', str(prefix))} --no-deps"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, shell=True, cwd=context, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    shutil.rmtree(context)
    assert (prefix / "bin/gpuplane").exists()
    [rules] = prefix.glob("lib/*/site-packages/gpuplane/admission/manifests.yaml")
    assert rules.read_text() == (CHART / "files/admission.yaml").read_text()


def test_the_chart_runs_the_image_as_its_own_user(helm):
    context = pod_of(helm.objects(), "controller")["spec"]["securityContext"]
    assert f"\nUSER {context['runAsUser']}:{context['runAsGroup']}\n" in DOCKERFILE
