package integration

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestBadInputChangesNothing(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n, c := h.Network("apps"), h.Container("web", 8080)
		h.Write("/run/lab/file", "", 0o644)
		h.Must(os.Symlink(lab.Binary(), h.Path[0]+"/alias"))
		before := h.Snapshot()
		add := func() *lab.Call { return n.Call("ADD", c) }
		ports := func(mapping string) *lab.Call { return add().Set("runtimeConfig", `{"portMappings": [`+mapping+`]}`) }
		for _, tc := range []struct {
			call    *lab.Call
			code    uint
			phrases []string
		}{
			{add().Set("subnet", `"10.0.0.0/24"`), codeConfig, []string{"subnet", `did you mean "subnets"`}},
			{add().Set("lock_timeout", `"1s"`), codeConfig, []string{`did you mean "lockTimeout"`}},
			{add().Set("subnets", `["10.0.0.0/33"]`), codeConfig, []string{"subnets", "CIDR"}},
			{add().Set("subnets", `["10.0.0.1/24"]`), codeConfig, []string{"write 10.0.0.0/24"}},
			{add().Set("bridge", `"br\" -j ACCEPT"`), codeConfig, []string{"bridge", "interface name"}},
			{add().Set("bridge", `"lo"`), codeConfig, []string{"bridge", "another name"}},
			{add().Set("mtuFrom", `"nebula1"`), codeConfig, []string{"mtuFrom", "nebula1"}},
			{add().Set("cniVersion", `"0.2.0"`), codeVersion, []string{"cniVersion", "0.3.0"}},
			{ports(`{"hostPort": 70000, "containerPort": 80}`), codeConfig, []string{"portMappings[0].hostPort", "65535"}},
			{ports(`{"hostPort": 80, "containerPort": 80, "protocol": "icmp"}`), codeConfig, []string{"protocol", "tcp, udp or sctp"}},
			{ports(`{"hostPort": 80, "containerPort": 80, "hostIP": "eth0"}`), codeConfig, []string{"hostIP", "eth0"}},
			{ports(strings.Repeat(`{"hostPort": 80, "containerPort": 80},`, 8192) + "{}"), codeConfig, []string{"limit of 8192"}},
			{add().Set("args", `"`+strings.Repeat("x", 4<<20)+`"`), codeConfig, []string{"limit of 4 MiB"}},
			{add().Set("delegates", `[`+bridge("br0", "10.1.0.0/24")+`, {"type": "nope"}]`), codeConfig, []string{"delegates[1].type", lab.StockDir()}},
			{add().Set("delegates", `[{"type": "bridge", "ipam": {"type": "nope"}}]`), codeConfig, []string{"delegates[0].ipam.type", lab.StockDir()}},
			{add().Set("delegates", `[{"type": "bridge", "x": `+strings.Repeat("[", 9997)+strings.Repeat("]", 9997)+`}]`), codeConfig, []string{"delegates[0].x", "100 levels"}},
			{add().Set("delegates", `[{"type": "nomad-bridge-cni"}]`), codeConfig, []string{"own delegate"}},
			{add().Set("delegates", `[{"type": "alias"}]`), codeConfig, []string{"this program itself"}},
			{add().Set("delegates", `[{"type": "macvlan", "master": "nope0", `+lanIPAM4+`}]`), codeConfig, []string{"delegates[0].master", "nope0"}},
			{add().Set("delegates", `[{"type": "macvlan", `+lanIPAM4+`}]`), codeConfig, []string{"master", "no default route"}},
			{add().Set("advertise", `"eth9"`), codeConfig, []string{"advertise", "eth0"}},
			{add().Setenv("CNI_ARGS", "IP=10.9.9.9"), codeConfig, []string{"IP", "10.9.9.9"}},
			{add().Setenv("CNI_NETNS", "/proc/1/ns/net"), codeEnvironment, []string{"CNI_NETNS", "host's own"}},
			{add().Setenv("CNI_NETNS", "/run/lab/file"), codeEnvironment, []string{"CNI_NETNS", "not a network namespace"}},
			{add().Setenv("CNI_NETNS", "/proc/1/ns/mnt"), codeEnvironment, []string{"not a network namespace"}},
			{add().Setenv("CNI_IFNAME", "a/b"), codeEnvironment, []string{"CNI_IFNAME"}},
			{add().Setenv("CNI_CONTAINERID", ""), codeEnvironment, []string{"CNI_CONTAINERID"}},
		} {
			_, err := tc.call.Run()
			h.Refused(err, tc.code, tc.phrases...)
			if tc.code == codeConfig {
				tc.call.Setenv("CNI_COMMAND", "DEL").Must() // a runtime's cleanup must not be stuck
			}
		}
		cmd := add().Cmd()
		cmd.Stdin = strings.NewReader("{\n \"name\": \"apps\",\n}")
		_, err := lab.Output(cmd)
		h.Refused(err, codeDecode, "line 3, column 1")
		h.Unchanged(before)
		bare(h, c)
	})
}

func TestNameThatAnInterfaceCannotKeep(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		before := h.Snapshot()
		for _, name := range []string{"eth%d", "eth\xff", "voilà", "all"} {
			_, err := n.Call("ADD", c).Setenv("CNI_IFNAME", name).Run()
			h.Refused(err, codeEnvironment, "CNI_IFNAME", "use a name like eth0")
			n.Call("DEL", c).Setenv("CNI_IFNAME", name).Must()
			h.Unchanged(before)
			answers(h, 8080, c)
		}
	})
}

func TestDelNeverTouchesTheHostsOwnInterface(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Sh("ip link add eth0 type veth peer name other0")
		h.Network("apps").Call("DEL", h.Container("web")).Setenv("CNI_NETNS", "/proc/1/ns/net").Must()
		h.Sh("ip link show eth0")
	})
}

func TestOverlappingNetworks(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		first := h.Network("first", `"bridge": "br1", "subnets": ["10.1.0.0/16"]`)
		second := h.Network("second", `"bridge": "br2", "subnets": ["10.1.0.0/24"]`)
		a, b := first.Add(h.Container("a", 8080)), h.Container("b", 8081)
		before := h.Snapshot()
		h.Refused(second.TryAdd(b), codeConfig, "10.1.0.0/24", "network first", "separate leases")
		h.Refused(h.Network("third", `"bridge": "br1", "subnets": ["10.3.0.0/24"]`).TryAdd(b), codeConfig, "share bridge br1")
		h.Unchanged(before)

		// A network that is no longer in use gives up its subnet.
		first.Del(a)
		answers(h, 8081, second.Add(b))
		lacks(h, h.Sh("ip link"), "br1")

		// Separate ranges of one LAN do not overlap.
		h.Network("low", delegates(`{"type": "macvlan", `+lanIPAM4+`}`)).Add(a)
		h.Network("high", delegates(`{"type": "macvlan", `+strings.ReplaceAll(lanIPAM4, "2.1", "2.2")+`}`)).Add(h.Container("c"))
	})
}

func TestSubnetChangesOnceItsContainersAreGone(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		old := h.Network("apps", `"subnets": ["10.1.0.0/24"]`)
		c := old.Add(h.Container("web", 8080))
		changed := h.Network("apps", `"subnets": ["10.2.0.0/24"]`)
		changed.Del(c)
		answers(h, 8080, changed.Add(c))
		equal(h, "address", c.IP(), "10.2.0.2")
		lacks(h, strings.Join(h.Snapshot(), "\n"), "10.1.0.")
	})
}

func TestAwkwardText(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", `"SUBNETS": ["10.1.0.0/24"], "portconflict": "NEWEST", "cni.dev/future": 1, "deviceID": "0000:01"`)
		clean := h.Baseline(n)
		c := h.Container("web")
		for _, id := range []string{"../../x", `a" -j ACCEPT $(reboot)`, "line\nbreak", strings.Repeat("long", 100), strings.Repeat("x", 128)} {
			call := func(command string) *lab.Call {
				return n.Call(command, c).Setenv("CNI_CONTAINERID", id).Setenv("CNI_ARGS", "NOMAD_JOB_ID=a=b;;bare;K=;NOMAD_GROUP_NAME=\"é\n").
					Set("runtimeConfig", `{"PORTMAPPINGS": [{"HOSTPORT": 8080, "containerport": 80, "Protocol": "TCP"},
						{"hostPort": 8080, "containerPort": 80, "protocol": "Udp"}]}`)
			}
			h.Must(json.Unmarshal(call("ADD").Must(), &c.Result))
			answers(h, 8080, c)
			contains(h, h.Sh("cat "+lab.StateDir+"/attachments/*"), `"id":"a=b"`)
			call("CHECK").Must()
			call("DEL").Must()
			h.Unchanged(clean)
		}
	})
}

func TestLogFile(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Network("apps", `"logFile": "/run/lab/cni.log", "logLevel": "info"`).Add(h.Container("web"))
		contains(h, h.Sh("cat /run/lab/cni.log"), "msg=done command=ADD container=web")
		h.Network("apps", `"logFile": "/run/nowhere/cni.log"`).Add(h.Container("unlogged"))
	})
}
