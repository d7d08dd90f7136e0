import pytest

from sweeps.core import InputError


def names(project, text, encoding="utf-8"):
    (project.folder / "conf/experiment/saved.yaml").write_bytes(f"defaults: [tiny, _self_]\r\n{text}".encode(encoding))
    return [candidate.name for candidate in project.plan("experiment=saved").sweep.candidates][1:]


def test_yaml_is_read_as_windows_saves_it(project):
    text = 'candidates: {café: {}, "007": {}, 12: {}, NA: {}}'
    assert names(project, text, "utf-8-sig") == ["café", "007", "12", "NA"]


def test_yaml_in_another_encoding_is_refused_with_the_fix(project):
    with pytest.raises(InputError, match=r"saved\.yaml is not UTF-8 text: it may be UTF-16.*Save it as UTF-8"):
        names(project, "seed: 1", "utf-16")


@pytest.mark.parametrize("name", ["007", "1.10", "no", "1e-4"])
def test_a_name_that_yaml_would_change_is_refused(name, project):
    with pytest.raises(InputError, match=f'line 2: YAML would not read the name {name} as text. Write "{name}"'):
        names(project, f"candidates: {{{name}: {{}}}}")


def test_interpolations_that_multiply_are_refused_before_they_are_expanded(project):
    levels = ", ".join(f'"k{n}": "${{.k{n + 1}}}${{model.k{n + 1}}}"' for n in range(40))
    with pytest.raises(InputError, match="past the limit of 1,000,000 values"):
        names(project, f"model: {{{levels}, k40: x}}")


def test_a_level_that_yaml_would_change_is_refused(project):
    with pytest.raises(InputError, match=r"the name 1\.10 as text"):
        names(project, "contexts: {factors: {version: [1.5, 1.10]}}")


@pytest.mark.parametrize("where", ["candidates: {a: {model.system_prompt: %s}}", "grid: {model.system_prompt: [%s]}"])
def test_an_escaped_interpolation_stays_text_in_a_candidate_and_in_a_grid(where, project):
    names(project, where % r"'\${seed} https://[^/]+'")
    assert project.plan("experiment=saved").sweep.candidates[-1].setup.model.system_prompt == "${seed} https://[^/]+"
