"""From trained networks to the one that is exported: an SVM, an ensemble, the classes' odds."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from wsi_engine.model.networks import Network
from wsi_engine.model.networks.multiscale import MultiscaleCnn
from wsi_training.fitting.fit import infer
from wsi_training.fitting.run import Run
from wsi_training.fitting.svm import add_svm
from wsi_training.progress import say, stage

_SVM_BATCH = 64


def finish_network(run: Run, networks: Sequence[Network], groups: set[str]) -> Network:
    finish, network = run.recipe.finish, networks[0]
    if finish.svm_tiles:
        return _with_svm(run, network, groups)
    if len(networks) > 1:
        from wsi_engine.model.networks.ensemble import Ensemble
        from wsi_engine.model.networks.timm_based import Multilevel

        network = Ensemble.of(cast(list[Multilevel], networks))
    bias = network.get_parameter("head.bias")
    bias.data += bias.new_tensor([finish.odds.get(name, 1) for name in run.recipe.card.classes]).log()
    return network


def _with_svm(run: Run, network: Network, groups: set[str]) -> Network:
    assert isinstance(network, MultiscaleCnn)
    sampler, classes, wanted = (
        run.sampler(groups, run.plain.model_copy(update={"flips": True})),
        run.recipe.card.classes,
        run.recipe.finish.svm_tiles,
    )
    features, fields = [], []
    with stage("SVM features") as report:
        for done in range(0, wanted, _SVM_BATCH):
            batch = sampler.draw(min(_SVM_BATCH, wanted - done), [run.recipe.fit.seed, done, 1])
            features.append(infer(network, batch)[0])
            fields += batch.fields
            report(len(fields), wanted, "")
    say("Searching for the SVM's C and gamma, which may take minutes.")
    known = [index for index, field in enumerate(fields) if field.label in classes]
    labels = np.array([classes.index(fields[index].label) for index in known])
    network, machine = add_svm(
        network, np.concatenate(features)[known], labels, [fields[index].group for index in known]
    )
    say(f"SVM: C = {machine.C:g}, gamma = {machine.gamma:g}, {len(machine.support_)} support vectors.")
    return network
