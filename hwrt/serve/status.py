"""The endpoints that report on the server: its models, its health, its status and its metrics."""

import time
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

import hwrt
from hwrt.llm import Model
from hwrt.observe.readings import read_devices, read_metrics
from hwrt.serve.responses import Json
from hwrt.serve.service import ServedModel, Service, service_of

router = APIRouter()

_WITHHELD_REASON = "see the server's log"
"""A device's own reason may quote any error, with paths and addresses."""


@router.get("/v1/models")
@router.get("/v1/models/")
async def models(request: Request) -> Response:
    service = service_of(request)
    return Json({"object": "list", "data": [_card(service, each) for each in service.models.values()]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    service = service_of(request)
    return Json(_card(service, service.find(name)))


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    """Report whether the models' devices are healthy. It needs no key, so it gives no details."""
    service = service_of(request)
    devices = service.rt.health()
    needed = {id for each in service.models.values() for id in each.model.devices}
    if all(id in devices and devices[id].state == "healthy" for id in needed):
        return Json({"status": "ok"})
    return Json({"status": "unavailable"}, 503)


@router.get("/status")
async def status(request: Request) -> Response:
    return Json(_status(service_of(request)))


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = service_of(request)
    text = await service.rt.to_thread(service.metrics.render, _status(service), read_metrics(service.rt))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _card(service: Service, served: ServedModel) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": int(service.started),
        "owned_by": "hwrt",
        "kind": served.model.kind,
        "max_model_len": served.model.context,
        **({"labels": served.model.labels} if served.model.labels else {}),
    }


def _activity(model: Model) -> dict[str, Any]:
    activity = model.activity()
    fields = asdict(activity)
    if experts := activity.experts:
        for phase, traffic in (("decode", experts.decode), ("prefill", experts.prefill)):
            rates = {"hit_rate": traffic.hit_rate, "bytes_read_per_token": traffic.bytes_read_per_token}
            fields["experts"][phase] |= rates
    return fields


def _status(service: Service) -> dict[str, Any]:
    return {
        "version": hwrt.__version__,
        "uptime": time.time() - service.started,
        "requests": {"unfinished": service.admission.taken, "limit": service.admission.limit},
        "devices": [
            asdict(each) | {"reason": each.reason and _WITHHELD_REASON} for each in read_devices(service.rt)
        ],
        "models": [
            {
                "name": each.name,
                "kind": each.model.kind,
                "devices": each.model.devices,
                "weights": each.model.weights,
                "context": each.model.context,
                "requests": {"unfinished": each.quota.taken, "limit": each.quota.limit},
                "activity": _activity(each.model),
                "routes": each.routes and each.routes.report(),
            }
            for each in service.models.values()
        ],
    }
