package integration

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const historyFile = "/var/lib/nomad-bridge-cni/history.jsonl"

// historyOf returns the holders and the events that the command finds, a few words for each.
func historyOf(h *lab.Host, args ...string) (holders, events string) {
	h.T.Helper()
	var answer struct {
		Holders, Events []struct {
			ContainerID, Event, Step, End string
			Code                          int
		}
	}
	h.Must(json.Unmarshal([]byte(operate(h, append([]string{"history", "--json"}, args...)...)), &answer))
	for _, t := range answer.Holders {
		holders += strings.TrimSpace(t.ContainerID+" "+t.End) + ", "
	}
	for _, e := range answer.Events {
		if e.Code != 0 {
			e.Event = "failed " + e.Event
		}
		events += strings.Join(strings.Fields(e.Event+" "+e.Step+" "+e.ContainerID), " ") + ", "
	}
	return strings.TrimSuffix(holders, ", "), strings.TrimSuffix(events, ", ")
}

func TestHistory(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.PrivateEtc()
		apps := h.Network("apps", `"subnets": ["10.5.0.0/24"]`)
		job := func(id, name string, ports ...int) *lab.Container {
			c := h.Container(id, ports...)
			c.Args = append(lab.JobArgs("prod", name, "main"), [2]string{"IP", "10.5.0.9"})
			return c
		}
		holdersAre := func(want string, args ...string) {
			h.T.Helper()
			got, _ := historyOf(h, args...)
			equal(h, "holders for "+strings.Join(args, " "), got, want)
		}
		now := func() string { return time.Now().Format(time.RFC3339Nano) }

		first := apps.Add(job("first", "shop", 8080))
		whileFirst := now()
		h.Refused(apps.TryAdd(job("refused", "shop")), codeAddressTaken)
		apps.Del(first)
		between := now()
		second := apps.Add(job("second", "a\x1b[2J\u009bb", 8080))
		h.Sh(`printf '{"version":1,"event":"AD' >>` + historyFile) // as a crash leaves it
		rival := apps.Add(h.Container("rival", 8080))
		flush(h)
		operate(h, "repair")
		flush(h)
		apps.Del(rival)
		second.Die()
		operate(h, "gc")
		_, events := historyOf(h)
		equal(h, "events", events, "ADD first, failed ADD refused, DEL first, ADD second, take-over rival, ADD rival, repair, repair, DEL rival, reclaim second")
		holdersAre("first DEL, second reclaim", "--ip", "10.5.0.9")
		holdersAre("first DEL", "--ip", "10.5.0.9", "--at", whileFirst)
		holdersAre("", "--ip", "10.5.0.9", "--at", between)
		holdersAre("first DEL, second reclaim, rival DEL", "--port", "8080")
		holdersAre("first DEL", "--job", "prod/shop")
		holdersAre("", "--job", "dev/shop")
		text := tryOperate(h, "history", "--port", "8080").exits(0, "skipped 1 line", "took host port 8080/tcp from container second")
		contains(h, squeezed(text), `apps prod a\x1b[2J\u009bb second 10.5.0.9 8080->80/tcp+udp`)
		lacks(h, text+operate(h, "history", "--json")+h.Sh("cat "+historyFile), "\x1b", "\u009b")
		for flag, value := range map[string]string{"--ip": "10.5.0", "--port": "70000", "--at": "last night", "--job": ""} {
			tryOperate(h, "history", flag, value).exits(2, flag)
		}

		// The drop-in's steps make one holder. That outlasts the ledger, and its line the log.
		installDropIn(h)
		builtIn := h.Conflist(nomadBridge)
		job3 := builtIn.Add(h.Container("third", 9090))
		holders, events := historyOf(h, "--port", "9090")
		equal(h, "the drop-in", holders+": "+events, "third: ADD portmap third")
		h.Sh("mv " + historyFile + " /run/lab/kept")
		holdersAre("third", "--port", "9090", "--at", "0s")
		builtIn.Del(job3)
		holdersAre("third DEL", "--port", "9090")
		h.Sh(`sed 's/"boot":"[^"]*"/"boot":"earlier"/' /run/lab/kept >` + historyFile)
		holdersAre("third reboot", "--port", "9090")

		// No call fails for the log's sake, and it can be turned off.
		for _, obstacle := range []string{"mkfifo " + historyFile, "mkdir " + historyFile, "ln -s /dev/full " + historyFile} {
			h.Sh("rm -r " + historyFile + "; " + obstacle)
			apps.Del(apps.Add(rival))
		}
		h.Sh("rm -r /var/lib/nomad-bridge-cni; mkdir -p /etc/nomad-bridge-cni; touch /etc/nomad-bridge-cni/history.off")
		apps.Del(apps.Add(rival))
		tryOperate(h, "history").exits(0, "turned off")
		h.Sh("test ! -e /var/lib/nomad-bridge-cni")
	})
}
