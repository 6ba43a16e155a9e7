from third_party import CHAT


def test_a_server_takes_it_by_name(installed, serve):
    server = serve("tiny")

    def ask(spec):
        return server.http.post("/v1/chat/completions", json={"messages": CHAT, "decoder": spec})

    [expected], reply = server.llm.chat(CHAT, decoder="margin:lead=0.1"), ask("margin:lead=0.1").json()
    assert reply["choices"][0]["message"]["content"] == expected.text
    assert reply["usage"]["forwards"] == expected.forwards
    assert ask("margin:lead=2").status_code == 400
