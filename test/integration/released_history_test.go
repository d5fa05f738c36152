package integration

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

var releasedHistory = flag.String("released-history", "", "name of the testdata directory that TestWriteReleasedHistory creates, such as 1.1.0")

// TestWriteReleasedHistory has the released binaries write every kind of event, and keeps
// the files as a fixture of internal/history. It is run by `make released-history`.
// Without the flag it only proves that it works.
func TestWriteReleasedHistory(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		fixture := "/run/lab/fixture"
		if *releasedHistory != "" {
			fixture = filepath.Join(lab.Root(), "internal", "host", "history", "testdata", *releasedHistory)
		}
		if _, err := os.Stat(fixture); err == nil {
			t.Skipf("%s exists", fixture)
		}
		h.InstallRelease()
		apps := h.Network("apps", `"subnets": ["10.5.0.0/24", "fd00:5::/64"]`)

		setBootID(h, "11111111")
		writeEventsOfCalls(h, apps)
		// The release does the same once the file has 8 MiB, which is too much for a fixture.
		h.Must(os.Rename(historyFile, filepath.Join(filepath.Dir(historyFile), "history.1.jsonl")))
		writeEventsOfRepairs(h, apps)
		installReleasedDropIn(h)
		h.Conflist(nomadBridge).Add(allocation(h, "built-in", 9090))
		setBootID(h, "22222222")
		apps.Del(apps.Add(h.Container("later", 8080)))

		contains(h, h.Sh("cat "+filepath.Dir(historyFile)+"/history*"),
			`"event":"ADD"`, `"event":"CHECK"`, `"event":"DEL"`, `"event":"GC"`, `"event":"STATUS"`,
			`"event":"take-over"`, `"event":"reclaim"`, `"event":"repair"`,
			`"by":"call"`, `"by":"command"`, `"by":"agent"`, `"step":"portmap"`, `"boot":"22222222"`)
		h.KeepFixture(filepath.Dir(historyFile), fixture)
	})
}

// setBootID has the sandbox's programs read another ID than the machine's, as after a reboot.
func setBootID(h *lab.Host, start string) {
	file := "/run/lab/boot-" + start
	h.Write(file, start+"-0000-0000-0000-000000000000\n", 0o444)
	h.Sh("mount --bind " + file + " /proc/sys/kernel/random/boot_id")
}

func writeEventsOfCalls(h *lab.Host, apps *lab.Network) {
	web := apps.Add(allocation(h, "web", 8080))
	apps.Check(web)
	refused := h.Container("refused").As("prod/shop")
	refused.Args = append(refused.Args, [2]string{"IP", web.IP()})
	h.Refused(apps.TryAdd(refused), codeAddressTaken)
	rival := h.Container("rival")
	rival.Mappings = []lab.Mapping{{HostPort: 8080, ContainerPort: 81, Protocol: "tcp"}, {HostPort: 53, ContainerPort: 5353, Protocol: "udp", HostIP: lab.HostV4}}
	apps.Del(apps.Add(rival))
	apps.Del(web)

	var ports []int
	for port := 20000; port < 20100; port++ {
		ports = append(ports, port)
	}
	apps.Del(apps.Add(h.Container("wide", ports...).As("prod/media")))

	// libcni sends these two only for a conflist of version 1.1.0.
	send := func(command string, n *lab.Network) error {
		call := n.Call(command, nil).Set("cniVersion", `"1.1.0"`).Set("cni.dev/valid-attachments", "[]")
		call.Program = filepath.Join(lab.InstallDir, "nomad-bridge-cni")
		_, err := call.Run()
		return err
	}
	apps.Add(h.Container("forgotten")).Die()
	h.Must(send("GC", apps))
	broken := h.Network("broken", delegates(`{"type": "missing"}`))
	h.Refused(send("STATUS", broken), codeUnavailable)
	h.Must(os.Remove(broken.File))
}

func writeEventsOfRepairs(h *lab.Host, apps *lab.Network) {
	dying := apps.Add(h.Container("dying", 8081).As("prod/batch"))
	flush(h)
	h.RunInstalled("repair")
	flush(h)
	apps.Check(dying)

	flush(h)
	agent := h.AgentCmd("run")
	agent.Path = filepath.Join(lab.InstallDir, "nomad-bridge-agent")
	stop := h.Start(agent)
	h.Eventually(func() error {
		_, err := h.Try(`grep -q '"by":"agent"' ` + historyFile)
		return err
	})
	stop()

	dying.Die()
	h.RunInstalled("gc")
}

// One file has the lines of both binaries, and a holder may begin in one's and end in the other's.
func TestUpgradeFromReleaseKeepsTheHistory(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.InstallRelease()
		apps := h.Network("apps")
		apps.Del(apps.Add(h.Container("gone", 8080).As("prod/shop")))
		leaving := apps.Add(h.Container("leaving", 8080).As("prod/shop"))
		staying := apps.Add(h.Container("staying", 8081, 8082, 8083).As("prod/db"))
		table := string(h.RunInstalled("history"))

		h.Upgrade()
		equal(h, "the table after the upgrade", string(h.RunInstalled("history")), table)
		apps.Del(leaving)
		apps.Add(h.Container("new", 8080).As("prod/shop"))

		holders, events := historyOf(h, "--port", "8080")
		equal(h, "holders of the port", holders, "gone DEL, leaving DEL, new")
		equal(h, "events of the port", events, "ADD gone, DEL gone, ADD leaving, DEL leaving, ADD new")
		for _, filter := range []string{"--ip " + staying.IP(), "--port 8082", "--job prod/db"} {
			holders, events = historyOf(h, strings.Fields(filter)...)
			equal(h, filter, holders+": "+events, "staying: ADD staying")
		}
	})
}
