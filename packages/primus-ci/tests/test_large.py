"""Reports that are larger than what is shown of them."""

import tracemalloc

from primus_ci import xmlstream

MIB = 2**20


def with_peak(ci, *args):
    tracemalloc.start()
    try:
        return ci(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_junit_keeps_only_what_it_shows(ci, write):
    def case(name, inside="", seconds=1):
        return f'<testcase classname="c" name="{name}" time="{seconds}">{inside}</testcase>'

    failure = f'<failure message="no">{"x" * 8000}</failure>'
    cases = [case("retried", failure), *(case(n, failure) for n in range(4000)), case("slow", seconds=9)]
    write({"a.xml": f"<testsuite>{''.join(cases)}{case('retried')}</testsuite>"})
    done, peak = with_peak(ci, "junit", "a.xml")
    assert "4,000 failed, 2 passed (1 flaky)" in done.out
    assert peak < 12 * MIB  # of 31
    data = ci("junit", "a.xml", "--json", "--slowest", 2).json
    assert [each["name"] for each in data["slowest"]] == ["c::slow", "c::retried"]
    assert (data["failures"][-1]["name"], data["failures"][-1]["message"]) == ("c::3999", "no")


def test_lcov_takes_a_few_bytes_for_each_line(ci, write):
    record = "".join(f"DA:{line},{line % 2},{'checksum' * 2}\r\n" for line in range(300, 800))
    write({"a.info": "".join(f"SF:p/{n}.c\r\n{record}end_of_record\r\n" for n in range(300))})
    done, peak = with_peak(ci, "coverage", "a.info", "--json")
    assert (done.json["lines"], done.json["covered"]) == (150_000, 75_000)
    assert peak < 14 * MIB


def test_colour_and_control_characters_go_wherever_a_piece_ends():
    class Text(list):
        text = list.append
        start = end = lambda *_: None

    document = "<a>" + "red&#27;[31m &amp;\x1b[0m&#x1;\x07." * 30 + "</a>"
    for size in range(1, 200):
        xmlstream.parse((document[at : at + size] for at in range(0, len(document), size)), found := Text())
        assert "".join(found) == "red &." * 30
