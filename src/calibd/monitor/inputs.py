"""Handlers for operator commands and lab values."""

from collections.abc import Sequence

from calibd.errors import InputError
from calibd.messages.inbound import Command, Lab, Scan
from calibd.messages.kinds import Action, EventType, RefitKind
from calibd.messages.outbound import Reply
from calibd.monitor import lab_values
from calibd.monitor.classification import ServiceState
from calibd.monitor.lab_validation import MIN_LABS_FOR_BIAS, LabMatch
from calibd.monitor.lifecycle import Lifecycle
from calibd.monitor.product import Product
from calibd.monitor.refits import RefitJob
from calibd.monitor.settings import Policy


class InputHandler:
    """Validates commands and lab values, and applies them to a `Lifecycle` and its products."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle, self._products = lifecycle, lifecycle.products
        self._context, self._state = lifecycle.context, lifecycle.context.state

    # Commands

    def execute_command(self, command: Command) -> str:
        """Execute `command` and return the reply, or raise InputError to refuse it."""
        return {
            Action.SERVICE_ON: self._start_service,
            Action.SERVICE_OFF: self._end_service,
            Action.MEASURE: self._announce_standard,
            Action.REFIT: self._request_refit,
            Action.DEPLOY: self._deploy_model,
            Action.APPROVE: self._approve_candidate,
            Action.ROLLBACK: self._roll_back,
        }[command.action](command)

    def _select_product(self, command: Command) -> Product:
        products, name = list(self._products.values()), command.product
        if name:
            products = [product] if (product := self._lifecycle.find_product(name)) else []
        elif command.action == Action.APPROVE:
            products = [product for product in products if product.lineage.candidate] or products
        if len(products) != 1:
            error = f"there is no product {name!r}" if name else "name a product"
            raise InputError(f"{error}; the instrument has {', '.join(self._products)}")
        return products[0]

    def _start_service(self, command: Command) -> str:
        if self._state.classifier.in_service:
            return "the instrument is already in service"
        self._state.classifier.set_service_state(ServiceState.IN_SERVICE)
        self._lifecycle.begin_epoch(self._state.seq)
        for product in self._products.values():
            product.start_service()
        message = _append_reason("service has begun", command)
        self._context.emit_event(EventType.SERVICE_STARTED, message, actor=command.actor)
        return "in service: results are `check` until it ends and the instrument has warmed up"

    def _end_service(self, command: Command) -> str:
        classifier, warm_up_s = self._state.classifier, self._state.settings.warm_up_s
        if classifier.service_state is ServiceState.OPERATING:
            return "the instrument is not in service"
        message = "service has ended" if classifier.in_service else "the warm-up was ended early"
        if classifier.in_service and warm_up_s:
            classifier.set_service_state(ServiceState.WARMING_UP, self._context.now + warm_up_s)
            message += f"; the warm-up takes {warm_up_s:g} s, or until service is ended again"
        else:
            classifier.set_service_state(ServiceState.OPERATING)
        event_message = _append_reason(message, command)
        self._context.emit_event(EventType.SERVICE_ENDED, event_message, actor=command.actor)
        return message

    def _announce_standard(self, command: Command) -> str:
        if not command.standard:
            raise InputError("name the standard that is to be measured")
        self._state.classifier.announce_standard(command.standard)
        return f"the next scan is standard {command.standard}"

    def _request_refit(self, command: Command) -> str:
        state, product = self._state, self._select_product(command)
        self._check_refit_allowed()
        if not product.model.predictor.predicts_numbers:
            raise InputError("a classifier is not refitted here; transfer it again and deploy that")
        if state.classifier.in_service or state.classifier.warm_up_end > self._context.now:
            raise InputError("the instrument is in service or warming up")
        has_labs = len(product.labs.matches) >= MIN_LABS_FOR_BIAS
        best_kind = RefitKind.FAULT_CORRECTION
        if state.standards.measurements:
            best_kind = RefitKind.STANDARDS
        elif has_labs and (product.state.needs_standards or not product.in_alarm):
            best_kind = RefitKind.LAB
        kind = command.kind or best_kind
        product.cancel_refits("a command requested it again", [kind])
        product.request_refit(_create_job(product, kind, command))
        return f"refit {state.refits.last_id} has started"

    def _deploy_model(self, command: Command) -> str:
        product, name = self._select_product(command), self._context.name
        self._check_refit_allowed()
        if command.model in (product.model.id, product.base.model.id):
            raise InputError(f"model {command.model} is already in use")
        instrument = self._context.archive.get_model(command.model).instrument
        if instrument not in ("", name):
            raise InputError(f"model {command.model} was made for {instrument}, not for {name}")
        product.lineage.set_pending_deploy(None)
        product.cancel_refits("another model was deployed", [RefitKind.DEPLOY])
        product.request_refit(_create_job(product, RefitKind.DEPLOY, command, command.model))
        return f"model {command.model} is being checked"

    def _check_refit_allowed(self) -> None:
        if self._state.settings.policy == Policy.LOCKED:
            raise InputError("the policy is `locked`: only the configuration can change the model")
        if (jobs := self._state.refits.jobs) and jobs[0].commanded:
            raise InputError(f"refit {jobs[0].refit_id} is still running; try again when it ends")

    def _approve_candidate(self, command: Command) -> str:
        product = self._select_product(command)
        if (candidate := product.lineage.candidate) is None:
            raise InputError("no model awaits approval")
        version = candidate.version
        if command.model not in ("", version.model):
            raise InputError(f"model {command.model} does not await approval; {version.model} does")
        if version.kind == RefitKind.DEPLOY:
            product.lineage.set_pending_deploy(None)
        reason = f"{_append_reason('approved', command)}; {candidate.message}"
        self._lifecycle.activate_model(product, version, reason, command.actor)
        return f"model {version.model} is active"

    def _roll_back(self, command: Command) -> str:
        product = self._select_product(command)
        lineage, active = product.lineage, product.lineage.active
        earlier_ids = [version.model for version in reversed(lineage.history)]
        if command.model not in ("", *earlier_ids):
            choices = ", ".join(earlier_ids) or "none"
            raise InputError(f"model {command.model} is not among the earlier models: {choices}")
        if not (earlier_ids or lineage.candidate or lineage.pending_deploy):
            raise InputError(f"model {active.model} is the first; there is no rollback target")
        product.cancel_all_refits(_append_reason("a rollback was requested", command))
        product.labs.set_reopened(False)
        product.mark_standards_tried(self._state.standards.revision)
        if (version := lineage.record_rollback(command.model)) is None:
            return f"the pending model was dropped; model {active.model} stays active"
        reset = version.masks_fault != active.masks_fault
        product.switch_model(version, _append_reason("rolled back", command), command.actor, reset)
        return f"model {version.model} is active again"

    # Lab values

    def add_lab(self, lab: Lab) -> Reply:
        """Store a new or corrected lab value, and match or re-evaluate it."""
        store, products = self._state.labs, self._products.values()
        key = lab_values.get_lab_key(lab)
        targets = {name for product in products for name in product.model.targets}
        if not (values := lab_values.select_target_values(lab, targets)):
            return self._reject_lab(key, f"it has none of {', '.join(sorted(targets))}")
        stored = store.records[key].values if key in store.records else {}
        if all(stored.get(name) == value for name, value in values.items()):
            return Reply(True, f"nothing new for {key}")
        record = Lab(values=stored | values, sample=lab.sample, time=lab.time)
        store.add_record(key, record, (k for product in products for k in product.lab_keys))
        corrections = [
            lab_values.format_value_change(name, old, new)
            for name, new in values.items()
            if (old := stored.get(name)) is not None and old != new
        ]
        if corrections:
            message = _append_reason(f"{key}: {', '.join(corrections)}", lab)
            self._context.emit_event(EventType.LAB_CORRECTED, message, actor=lab.actor)
        for product in products:
            if key in product.lab_keys:
                if corrections:
                    product.cancel_refits(f"the lab value of {key} was corrected", [RefitKind.LAB])
                    if key in product.lineage.active.lab_keys:
                        product.labs.set_reopened(True)
                product.evaluate_labs()
                return Reply(True, f"{key} was updated")
        return self.match_lab(key)

    def match_lab(self, key: str, unstored: Sequence[Scan] = ()) -> Reply:
        """Match a stored lab value to its scans, or let it wait for them.

        `unstored` holds the scored scans that the archive does not have yet.
        """
        state, lab = self._state, self._state.labs.records[key]
        state.labs.clear_pending(key)
        match = lab_values.find_lab_scans(lab, self._context.archive, state.settings, unstored)
        scan_time = None if lab.time is None else lab.time - state.settings.lab_delay_s
        matched_by_id = lab.sample and (match.ambiguity or any(s.sample for s in match.scans))
        if not matched_by_id and (scan_time is None or scan_time > state.scan_time):
            state.labs.set_pending(key, scan_time)
            return Reply(True, f"{key} waits for its scan")
        if match.ambiguity:
            return self._reject_lab(key, match.ambiguity, ambiguous=True)
        product = self._lifecycle.find_product(match.scans[0].product) if match.scans else None
        if product is None or not product.model.predictor.predicts_numbers:
            return self._reject_lab(key, "no scan was found for it")
        converted = self._context.convert_pulses(match.get_subsample(), product.model)
        scans, spectra = lab_values.select_sample_scans(product.model, converted)
        if not scans:
            return self._reject_lab(key, "its scans are unusable")
        if not lab_values.is_homogeneous(product.model, spectra):
            return self._reject_lab(key, "its scans differ too much", ambiguous=True)
        if scans[0].seq <= product.labs.start_seq:
            return self._reject_lab(key, "the instrument has changed since its scan")

        state.record_check(max(state.last_check_time, scans[0].received))
        seqs, spectrum = lab_values.average_sample_scans(scans, spectra)
        for message in product.labs.add_match(product.lab_inputs, LabMatch(key, seqs), spectrum):
            product.emit_event(EventType.LAB_OUTLIER, message)
        product.evaluate_labs()
        return Reply(True, f"{key} was matched to scan {scans[0].seq}")

    def _reject_lab(self, key: str, reason: str, *, ambiguous: bool = False) -> Reply:
        message = f"the lab value of {key} is not used: {reason}"
        event_type = EventType.LAB_AMBIGUOUS if ambiguous else EventType.LAB_UNUSED
        self._context.emit_event(event_type, message)
        return Reply(False, message)


def _create_job(product: Product, kind: RefitKind, command: Command, model: str = "") -> RefitJob:
    actor, reason = command.actor, command.reason
    return RefitJob(product.name, kind, model, commanded=True, actor=actor, reason=reason)


def _append_reason(message: str, source: Command | Lab) -> str:
    return f"{message} ({source.reason})" if source.reason else message
