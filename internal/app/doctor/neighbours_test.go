package doctor

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model"
)

func TestJudge(t *testing.T) {
	for name, c := range map[string]struct {
		entries, addresses int
		overflows          uint64
		// severity is empty if the table is large enough.
		severity survey.Severity
		phrase   string
	}{
		"idle":                     {entries: 10, addresses: 3},
		"just below nine tenths":   {entries: 921, addresses: 460},
		"nine tenths":              {entries: 922, severity: survey.Warning, phrase: "nearly full"},
		"full, with nothing lost":  {entries: 1024, severity: survey.Warning, phrase: "nearly full"},
		"full":                     {entries: 1024, overflows: 7, severity: survey.Error, phrase: "is full"},
		"evicted after a burst":    {entries: 512, overflows: 7, severity: survey.Warning, phrase: "has been full"},
		"an overflow long ago":     {entries: 100, overflows: 7},
		"many containers, at rest": {entries: 10, addresses: 5000, severity: survey.Warning, phrase: "will fill"},
	} {
		full := neighbourTable{family: model.IPv4, entries: c.entries, softLimit: 512, limit: 1024, overflows: c.overflows}
		f, tooSmall := full.judge(c.addresses)
		if tooSmall != (c.severity != "") || f.Severity != c.severity || !strings.Contains(f.Cause, c.phrase) {
			t.Errorf("%s: got %t and %+v, want %q and %q", name, tooSmall, f, c.severity, c.phrase)
		}
	}
}

func TestFixLeavesRoomAndLowersNothing(t *testing.T) {
	for _, c := range []struct {
		table     neighbourTable
		addresses int
		want      string
	}{
		{neighbourTable{family: model.IPv4, entries: 1000, softLimit: 512, limit: 1024}, 0, "net.ipv4.neigh.default.gc_thresh3=8192 net.ipv4.neigh.default.gc_thresh2=4096 "},
		{neighbourTable{family: model.IPv6, entries: 10, softLimit: 512, limit: 1024}, 1000, "net.ipv6.neigh.default.gc_thresh3=16000 net.ipv6.neigh.default.gc_thresh2=8000 "},
		{neighbourTable{family: model.IPv4, entries: 1000, softLimit: 5000, limit: 1024}, 0, "net.ipv4.neigh.default.gc_thresh3=8192 net.ipv4.neigh.default.gc_thresh2=5000 "},
	} {
		f, _ := c.table.judge(c.addresses)
		if !strings.HasPrefix(f.Fix, "sysctl -w "+c.want) {
			t.Errorf("%+v: got %q, want %q", c.table, f.Fix, c.want)
		}
	}
}

func TestAReplyWithoutLimitsIsAnError(t *testing.T) {
	if parsed, err := parseNeighbourTable(nil); err == nil {
		t.Errorf("got %+v", parsed)
	}
}
