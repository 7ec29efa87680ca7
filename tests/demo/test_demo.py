import re
import signal

from tests.support.waiting import eventually


async def test_the_printed_link_shows_conversations_staying_on_their_cache(demo):
    assert "<title>llmproxy" in await (await demo.http.get(demo.admin_url)).text()
    endpoints = (await demo.get(f"{demo.admin_url}/api/endpoints"))["endpoints"]
    assert all(each["name"].startswith("sim-") and each["attributes"]["zone"] for each in endpoints)

    async def later_turn_was_cached():
        decisions = (await demo.get(f"{demo.admin_url}/api/decisions"))["decisions"]
        return any(
            each["session"] == "hit" and each["usage"] and each["usage"]["cached"] for each in decisions
        )

    await eventually(later_turn_was_cached, timeout=60)
    demo.process.send_signal(signal.SIGINT)
    assert await demo.process.wait() == 0
    assert "Traceback" not in demo.output.read_text()


async def test_a_server_dies_and_its_streams_go_on(demo):
    def told():
        return re.search(
            r"finished \d+ streams?, and (\d+) failed. See one:\n.* explain (\S+)", demo.output.read_text()
        )

    failed, request_id = (await eventually(told, timeout=100)).groups()
    decision = await demo.get(f"{demo.admin_url}/api/decisions/{request_id}")
    killed = re.search(r"Killed (\S+)", demo.output.read_text())[1]
    assert (failed, decision["status"], decision["resumes"]) == ("0", 200, ["resumed"])
    assert decision["attempts"][0]["endpoint"] == killed != decision["endpoint"]
