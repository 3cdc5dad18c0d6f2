"""Files that contain bytecode of another Python version raise ``ValueError``."""

import inspect
import sys
from types import CodeType

import cloudpickle
import numpy as np
import pytest
import torch as th

from sb3_pg import DPG, ActorCritic
from sb3_pg.analysis import linear_gains
from sb3_pg.pickles import PYTHON_VERSION, is_native_bytecode
from sb3_pg.policies import LinearPolicy

#: ``(lambda x: x).__code__.co_code`` of each version.
IDENTITY_BYTECODE = {
    "3.11": bytes([151, 0, 124, 0, 83, 0]),
    "3.14": bytes([128, 0, 86, 0, 35, 0]),
    "3.15": bytes([128, 0, 0, 0, 85, 0, 33, 0]),
}
OTHER_VERSIONS = [version for version in IDENTITY_BYTECODE if version != PYTHON_VERSION]


class PickledCode:
    """Pickles as cloudpickle's code object of ``lambda x: x`` under the given Python version."""

    def __init__(self, version):
        self.bytecode = IDENTITY_BYTECODE[version]

    def __reduce__(self):
        constructor, args = cloudpickle.cloudpickle._code_reduce((lambda x: x).__code__)
        return constructor, (*args[:6], self.bytecode, *args[7:])


def save_policy(path, features):
    policy = ActorCritic("LinearPolicy", "CartPole-v1", policy_kwargs=dict(features=features)).policy
    policy.save(path)
    return th.load(path, weights_only=False)


@pytest.mark.parametrize("version", OTHER_VERSIONS)
def test_unversioned_policy_file_raises_on_foreign_bytecode(version, tmp_path):
    path = tmp_path / "policy.pth"
    contents = save_policy(path, lambda x: x)
    del contents["python_version"]
    th.save(contents, path, pickle_module=cloudpickle)
    assert LinearPolicy.load(path).predict(np.zeros(4))[0] in (0, 1)
    contents["data"]["features"] = PickledCode(version)
    th.save(contents, path, pickle_module=cloudpickle)
    with pytest.raises(ValueError, match=r"policy\.pth holds code that another Python version compiled"):
        LinearPolicy.load(path)


def test_recorded_version_is_checked_only_if_file_contains_bytecode(tmp_path):
    path = tmp_path / "policy.pth"
    th.save(save_policy(path, "raw") | {"python_version": "3.99"}, path, pickle_module=cloudpickle)
    LinearPolicy.load(path)
    th.save(save_policy(path, lambda x: x) | {"python_version": "3.99"}, path, pickle_module=cloudpickle)
    with pytest.raises(ValueError, match=r"Python 3\.99 compiled"):
        LinearPolicy.load(path)


@pytest.mark.parametrize("version", OTHER_VERSIONS)
def test_replay_buffer_and_vec_normalize_raise_on_foreign_bytecode(version, tmp_path):
    path = tmp_path / "object.pkl"
    path.write_bytes(cloudpickle.dumps(PickledCode(version)))
    model = DPG("LinearPolicy", "Pendulum-v1", critic="q", buffer_size=100)
    with pytest.raises(ValueError, match="another Python version"):
        model.load_replay_buffer(path)
    with pytest.raises(ValueError, match="another Python version"):
        linear_gains(model, vec_normalize=path)


def test_bytecode_of_this_interpreter_is_accepted():
    pending = [compile(inspect.getsource(sys.modules[name]), name, "exec") for name in ("inspect", "contextlib")]
    while pending:
        code = pending.pop()
        assert is_native_bytecode(code.co_code), code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
