"""What SageMaker says of an endpoint, its config, an inference component and their models."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_neuron.diagnosis.versions import known_conflict, runtime_version
from pytest_neuron.probes.hosting import HostedModel
from pytest_neuron.runtimes.sagemaker.clients import AWS_ERRORS, code_of, may_pass
from pytest_neuron.util.urls import HostedAddress

IN_SERVICE = "InService"
_NO_AMI = "none is set, and the default may have an old Neuron driver (InferenceAmiVersion)"
_DRIVER_OF_AMI = {"al2-ami-sagemaker-inference-neuron-2": "2.19"}

Description = Mapping[str, Any]


@dataclass(frozen=True)
class EndpointState:
    """The part of an endpoint, or of its component, that changes. Times are seconds since 1970."""

    status: str
    failure_reason: str
    config_name: str
    created: float
    changed: float
    # By how their log streams' names begin. SageMaker leaves these out until it is in service.
    instance_counts: dict[str, int]
    # The config that an update is deploying.
    pending_config: str = ""
    # What a component deploys: one for each type of instance.
    specifications: tuple[Description, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Deployment:
    """What an endpoint's config, or a component, deploys."""

    # Empty unless all of them are known.
    models: tuple[HostedModel, ...]
    instance_counts: dict[str, int]
    # For the message of a failure.
    facts: dict[str, str]
    # As EC2 names them. There are none unless every variant states its own.
    instance_types: tuple[str, ...] = ()
    needs_a_component: bool = False


def read_state(sagemaker: Any, address: HostedAddress) -> EndpointState:
    endpoint = sagemaker.describe_endpoint(EndpointName=address.endpoint)
    counts = {}
    for variant in endpoint.get("ProductionVariants", ()):
        counts[f"{variant['VariantName']}/"] = variant.get("CurrentInstanceCount", 1)
    state = EndpointState(
        status=endpoint["EndpointStatus"],
        failure_reason=endpoint.get("FailureReason", ""),
        config_name=endpoint.get("EndpointConfigName", ""),
        created=endpoint["CreationTime"].timestamp(),
        changed=endpoint["LastModifiedTime"].timestamp(),
        instance_counts=counts,
        pending_config=endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName", ""),
    )
    if not address.component:
        return state
    component = sagemaker.describe_inference_component(InferenceComponentName=address.component)
    return _with_component(state, component)


def _with_component(state: EndpointState, component: Description) -> EndpointState:
    """A component's status counts once its endpoint is in service."""
    if state.status == IN_SERVICE:
        status = component["InferenceComponentStatus"]
        reason = component.get("FailureReason", "")
        state = dataclasses.replace(state, status=status, failure_reason=reason)
    return dataclasses.replace(
        state,
        created=component["CreationTime"].timestamp(),
        changed=component["LastModifiedTime"].timestamp(),
        instance_counts={"": component.get("RuntimeConfig", {}).get("CurrentCopyCount", 1)},
        specifications=tuple(component.get("Specifications") or [component["Specification"]]),
    )


def read_deployment(sagemaker: Any, state: EndpointState) -> Deployment:
    """What may not be read is said to be unknown, since an endpoint can be tested without it."""
    try:
        config = sagemaker.describe_endpoint_config(EndpointConfigName=state.config_name)
    except AWS_ERRORS as error:
        unknown = _unknown("DescribeEndpointConfig", error)
        return Deployment((), {}, {"instance": unknown, "AMI": unknown})
    variants = config["ProductionVariants"]
    pools = [pool for variant in variants for pool in _pools_of(variant)]
    counts = {f"{one['VariantName']}/": one.get("InitialInstanceCount", 1) for one in variants}
    facts = {
        "instance": _listed(one.get("InstanceType", "not stated") for one in pools),
        "AMI": _listed(one.get("InferenceAmiVersion", _NO_AMI) for one in pools),
    }
    stated = [one.get("InstanceType", "").removeprefix("ml.") for one in pools]
    types = tuple(stated) if all(stated) else ()
    users = state.specifications or pools
    if not state.specifications and not any("ModelName" in pool for pool in pools):
        return Deployment((), counts, facts, types, needs_a_component=True)
    try:
        models = [_model_of(sagemaker, user) for user in users]
    except AWS_ERRORS as error:
        facts["image"] = _unknown("DescribeModel", error)
        return Deployment((), counts, facts, types)
    facts["image"] = _listed(model.image or "not stated" for model in models)
    if state.specifications:
        pairs = [(pool, model) for pool in pools for model in models]
    else:
        pairs = list(zip(pools, models, strict=True))
    conflicts = _driver_conflicts(pairs)
    if conflicts:
        facts["driver"] = conflicts
    return Deployment(tuple(models), counts, facts, types)


def _unknown(call: str, error: Exception) -> str:
    """Raises an error that may pass, so that the call is made again."""
    if may_pass(error):
        raise error
    return f"unknown: {call} gave {code_of(error) or error}"


def _pools_of(variant: Description) -> list[Description]:
    """A variant for each of its instance pools, which may have a model of its own."""
    pools: list[Description] = []
    for pool in variant.get("InstancePools", ()):
        own = {"InstanceType": pool["InstanceType"]}
        if "ModelNameOverride" in pool:
            own["ModelName"] = pool["ModelNameOverride"]
        pools.append({**variant, **own})
    return pools or [variant]


def _model_of(sagemaker: Any, user: Description) -> HostedModel:
    """The model that a variant or a component names, or the container that a component has."""
    name = user.get("ModelName")
    if not name:
        own = user.get("Container", {})
        image = own.get("DeployedImage", {}).get("SpecifiedImage", "")
        return HostedModel("", own.get("ArtifactUrl", ""), image, own.get("Environment", {}))
    model = sagemaker.describe_model(ModelName=name)
    container = model.get("PrimaryContainer") or model.get("Containers", [{}])[0]
    unpacked = container.get("ModelDataSource", {}).get("S3DataSource", {})
    source = container.get("ModelDataUrl") or unpacked.get("S3Uri", "")
    return HostedModel(name, source, container.get("Image", ""), container.get("Environment", {}))


def _driver_conflicts(pairs: Sequence[tuple[Description, HostedModel]]) -> str:
    """What is known against each image on the driver of its pool's AMI."""
    conflicts = []
    for pool, model in pairs:
        driver = _DRIVER_OF_AMI.get(pool.get("InferenceAmiVersion", ""))
        family = pool.get("InstanceType", "").removeprefix("ml.")[:4]
        conflict = known_conflict(driver, runtime_version(model.image, {}), family)
        if conflict:
            conflicts.append(f"{conflict}. The AMI decides the driver, so use an older image")
    return _listed(conflicts)


def _listed(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
