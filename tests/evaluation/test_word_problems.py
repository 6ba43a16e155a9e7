import hashlib
import operator
import re
from itertools import islice

from redraft import LLM
from redraft.evaluation.word_problems import final_answer, problems

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculations(problem):
    return tuple(re.findall(r"(\d+) ([-+*/]) (\d+) = (\d+)", problem.solution))


def test_solutions_are_right():
    for problem in islice(problems("train"), 500):
        assert all(OPERATIONS[op](int(a), int(b)) == int(c) for a, op, b, c in calculations(problem))
        assert final_answer(problem.solution) == problem.answer == int(calculations(problem)[-1][-1])
        assert 2 <= problem.solution.count("Step ") <= 6
        assert not re.search(r"[][{}|()]", problem.question + problem.solution)


def test_training_never_meets_a_test_problem_in_any_wording():
    trained = set(map(calculations, islice(problems("train"), 10_000)))
    assert trained.isdisjoint(map(calculations, islice(problems("test"), 500)))


def test_the_test_set_is_fixed():
    questions = "".join(problem.question for problem in islice(problems("test"), 500))
    assert hashlib.sha256(questions.encode()).hexdigest()[:16] == "2d7932031fa7647a"


def test_the_embedded_models_solve_unseen_problems_and_oput_needs_far_fewer_forwards():
    unseen = list(islice(problems("test"), 500))
    chats = [[{"role": "user", "content": problem.question}] for problem in unseen]

    def score(model):
        results = LLM(model).chat(chats)  # with no limit given
        right = sum(
            final_answer(r.text) == problem.answer for r, problem in zip(results, unseen, strict=True)
        )
        return right / 5, sum(len(r.token_ids) for r in results) / sum(r.forwards for r in results)

    (base_accuracy, base_speed), (accuracy, speed) = score("tiny-base"), score("tiny")
    assert base_accuracy >= 90
    assert accuracy >= base_accuracy - 1
    assert speed >= 2.5 * base_speed


def test_with_no_limit_given_an_answer_of_several_blocks_reaches_its_end():
    problem = next(problem for problem in problems("validation") if "Step 4" in problem.solution)
    [result] = LLM("tiny").chat([{"role": "user", "content": problem.question}])
    assert result.finish_reason == "stop" and len(result.token_ids) > 3 * 32
    assert final_answer(result.text) == problem.answer
