package history_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/host/history"
)

// released holds both files of the history, as release 1.1.0 wrote them.
const released history.Dir = "testdata/1.1.0"

// clock spells only the seconds of a time. The fixture was written within one minute.
func clock(at time.Time) string {
	if at.IsZero() {
		return "-"
	}
	return at.UTC().Format("05.000000")
}

func describeHolder(h history.Holder) string {
	job := strings.TrimRight(strings.Join([]string{h.Job.Namespace, h.Job.ID, h.Job.Group, h.Job.Alloc}, "/"), "/")
	words := []string{h.Network, strings.Trim(h.ContainerID+"@"+h.IfName, "@"), job}
	for _, addr := range h.Addrs {
		words = append(words, addr.String())
	}
	if len(h.Ports) > 2 {
		return fmt.Sprintf("%s %d ports", strings.Join(words, " "), len(h.Ports))
	}
	for _, m := range h.Ports {
		words = append(words, fmt.Sprintf("%s>%d", m, m.ContainerPort))
	}
	return strings.Join(words, " ")
}

// describeEntry spells out every field that is set, without going through the file format.
func describeEntry(e history.Entry) string {
	text := fmt.Sprintf("%s %s %s by %s: %s %s", clock(e.Time), e.Event, e.Step, e.By, describeHolder(e.Holder), e.State)
	if !e.Since.IsZero() {
		text += " since " + clock(e.Since)
	}
	if e.Seconds != 0 {
		text += fmt.Sprintf(" in %gs", e.Seconds)
	}
	if e.Changes != nil {
		text += fmt.Sprint(" ", e.Changes)
	}
	if e.Code != 0 {
		text += fmt.Sprintf(" code %d", e.Code)
	}
	return strings.Join(strings.Fields(text+" "+e.Detail+" "+e.Error+" boot "+e.Boot), " ")
}

func TestReleasedHistoryIsReadWhole(t *testing.T) {
	const (
		web      = "apps web@eth0 prod/shop/front/web"
		webHolds = web + " 10.5.0.2 fd00:5::2 8080/tcp>80 8080/udp>80"
		webNamed = `container web on network apps (job "shop" in namespace "prod")`
		rival    = "apps rival@eth0 10.5.0.3 fd00:5::3"
		wide     = "apps wide@eth0 prod/media/main 10.5.0.4 fd00:5::4 200 ports"
		dying    = "apps dying@eth0 prod/batch/main 10.5.0.6 fd00:5::6 8081/tcp>80 8081/udp>80"
		builtIn  = "nomad built-in@eth0 prod/shop/front/built-in 172.26.64.2"
		later    = "apps later@eth0 10.5.0.7 fd00:5::7 8080/tcp>80 8080/udp>80"
		mended   = " map[missing:15] missing: nftables table nomad_cni; missing: nftables port mappings to 10.5.0.6; " +
			"missing: nftables port mappings to fd00:5::6; and 12 more"
		boot1, boot2 = " boot 11111111", " boot 22222222"
	)
	want := []string{
		"01.328610 ADD by call: " + webHolds + " attached in 0.045455s" + boot1,
		"01.345031 CHECK by call: " + web + " in 0.009119s" + boot1,
		"01.356037 ADD by call: apps refused@eth0 prod/shop/main in 0.002401s code 103 address 10.5.0.2 belongs to " + webNamed +
			", which is still running; stop it, or ask for another address" + boot1,
		"01.408415 take-over by call: " + rival + " 8080/tcp>81 took host port 8080/tcp from " + webNamed + boot1,
		"01.410763 ADD by call: " + rival + " 192.0.2.10:53/udp>5353 8080/tcp>81 attached in 0.046535s" + boot1,
		"01.487341 DEL by call: " + rival + " 192.0.2.10:53/udp>5353 8080/tcp>81 removed since 01.382354 in 0.070708s" + boot1,
		"01.531774 DEL by call: " + webHolds + " removed since 01.326724 in 0.039417s" + boot1,
		"01.567273 ADD by call: " + wide + " attached in 0.024282s" + boot1,
		"01.623929 DEL by call: " + wide + " removed since 01.562782 in 0.047218s" + boot1,
		"01.653594 ADD by call: apps forgotten@eth0 10.5.0.5 fd00:5::5 attached in 0.019796s" + boot1,
		"01.694561 reclaim by call: apps forgotten@eth0 10.5.0.5 fd00:5::5 removed since 01.651949 in 0.011546s it got no DEL" + boot1,
		"01.704999 GC by call: apps in 0.023257s" + boot1,
		`01.709647 STATUS by call: broken in 0.000139s code 50 delegates[0].type: no plugin "missing" in /run/lab/shadow, /run/lab/cni/bin; ` +
			"install it there or add its directory to CNI_PATH" + boot1,
		"01.739919 ADD by call: " + dying + " attached in 0.020909s" + boot1,
		"01.790717 repair by command: in 0.036148s" + mended + boot1,
		"01.846782 repair by call: in 0.033462s" + mended + boot1,
		"01.847172 CHECK by call: apps dying@eth0 prod/batch/main in 0.035283s" + boot1,
		"01.909567 repair by agent: in 0.038614s" + mended + boot1,
		"01.989444 reclaim by command: " + dying + " removed since 01.737643 in 0.031535s it got no DEL" + boot1,
		"02.090131 ADD by call: " + builtIn + " attached in 0.063251s" + boot1,
		"02.188397 ADD portmap by call: " + builtIn + " 9090/tcp>80 9090/udp>80 attached in 0.031371s" + boot1,
		"02.239780 ADD by call: " + later + " attached in 0.037718s" + boot2,
		"02.308099 DEL by call: " + later + " removed since 02.225060 in 0.063087s" + boot2,
	}
	var got []string
	skipped, err := released.Read(func(e history.Entry, _ bool) { got = append(got, describeEntry(e)) })
	if err != nil || skipped > 0 || len(got) != len(want) {
		t.Fatalf("read %d entries and skipped %d, want %d: %v", len(got), skipped, len(want), err)
	}
	for i := range want {
		if got[i] != want[i] {
			t.Errorf("entry %d:\n got %s\nwant %s", i, got[i], want[i])
		}
	}
}

func TestReleasedHistoryTellsWhoHeldWhat(t *testing.T) {
	const (
		web     = "web 01.328610 to 01.531774 DEL"
		wide    = "wide 01.567273 to 01.623929 DEL"
		builtIn = "built-in 02.090131 to 02.239780 reboot"
	)
	for _, c := range []struct {
		query history.Query
		want  []string
	}{
		{history.Query{Port: 8080}, []string{web, "rival 01.410763 to 01.487341 DEL", "later 02.239780 to 02.308099 DEL"}},
		{history.Query{Port: 8080, At: time.Date(2026, 12, 31, 4, 26, 1, 500_000_000, time.UTC)}, []string{web}},
		{history.Query{Port: 20000}, []string{wide}},
		{history.Query{Port: 20099}, []string{wide}},
		{history.Query{Port: 20100}, nil},
		{history.Query{Port: 9090}, []string{builtIn}},
		{history.Query{Addr: netip.MustParseAddr("fd00:5::6")}, []string{"dying 01.739919 to 01.989444 reclaim"}},
		{history.Query{Job: "prod/shop"}, []string{web, builtIn}},
	} {
		answer, err := released.Ask(c.query, nil)
		var got []string
		for _, h := range answer.Holders {
			got = append(got, fmt.Sprintf("%s %s to %s %s", h.ContainerID, clock(h.From), clock(h.Until), h.End))
		}
		if err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%+v: %v\n got %q\nwant %q", c.query, err, got, c.want)
		}
	}
}
