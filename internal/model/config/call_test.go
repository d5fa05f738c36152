package config_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

type env map[string]string

func call(changes env) (config.Call, error) {
	e := env{"CNI_COMMAND": "ADD", "CNI_CONTAINERID": "c1", "CNI_IFNAME": "eth0", "CNI_NETNS": "/run/netns/c1"}
	maps.Copy(e, changes)
	return config.ParseCall(func(key string) string { return e[key] })
}

func TestCallVariables(t *testing.T) {
	for _, changes := range []env{
		{"CNI_COMMAND": "DEL", "CNI_NETNS": ""},
		{"CNI_COMMAND": "GC", "CNI_NETNS": "", "CNI_IFNAME": "", "CNI_CONTAINERID": ""},
	} {
		c, err := call(changes)
		wantPrinted(t, "[/opt/cni/bin /usr/libexec/cni] <nil>", c.Path, err)
	}
	t.Chdir("/")
	c, err := call(env{"CNI_PATH": "/a:b"})
	wantPrinted(t, "[/a /b] <nil>", c.Path, err)

	for _, c := range [][3]string{
		{"CNI_COMMAND", "add", "use ADD"},
		{"CNI_CONTAINERID", "", "ADD needs it"},
		{"CNI_NETNS", "", "ADD needs it"},
		{"CNI_IFNAME", "", "ADD needs it"},
		{"CNI_IFNAME", "../eth0", "like eth0"},
		{"CNI_IFNAME", "sixteen-letters0", "like eth0"},
	} {
		_, err := call(env{c[0]: c[1]})
		wantRefusal(t, err, cnierr.Environment, c[0], c[2])
	}
}

func TestNamesThatAnInterfaceCannotKeep(t *testing.T) {
	for name, cause := range map[string]string{
		"eth%d": "pattern", "%": "pattern", "a%sb": "pattern", "eth\xff": "UTF-8", "voilà": "0xa0", "all": "sysctls", "default": "sysctls",
		"eth0": "", "é": "", "all0": "", "a.b@c+": "",
	} {
		for _, command := range []string{"ADD", "CHECK", "DEL"} {
			c, err := call(env{"CNI_COMMAND": command, "CNI_IFNAME": name})
			if cause == "" || command == "DEL" {
				wantPrinted(t, name+" c1 <nil>", c.IfName, c.ContainerID, err)
				continue
			}
			wantRefusal(t, err, cnierr.Environment, fmt.Sprintf("CNI_IFNAME: %q: ", name), cause)
			wantRefusal(t, err, cnierr.Environment, "CNI_IFNAME", "; use a name like eth0")
		}
	}
}

func TestStandInIDsNeverChange(t *testing.T) {
	// A DEL after an upgrade must find the rules and leases of the ADD before it.
	wantPrinted(t, "c1 id-c8687a08aa5d6ed2044328fa6a697ab8", config.SafeID("c1"), config.SafeID("a b"))
}

func TestArgsForPlugins(t *testing.T) {
	const args = config.Args(`IgnoreUnknown=false;NOMAD_JOB_ID=a=b;stray;=x;IP=10.0.0.5;CONSUL_IPTABLES_CONFIG={"k":"v=="};K=`)
	wantPrinted(t, "IgnoreUnknown=true;IP=10.0.0.5;K=", args.For(true))
	wantPrinted(t, `IgnoreUnknown=true;CONSUL_IPTABLES_CONFIG={"k":"v=="};K=`, args.For(false, "IP"))
	wantPrinted(t, "", config.Args("IgnoreUnknown=1").For(true))
	wantPrinted(t, "a=b", args.Job().ID)
}

func FuzzStockPluginsAcceptAnyIDAndArgs(f *testing.F) {
	for _, text := range []string{"", "c1", "../x", "-rf", `a" -j DROP`, "ü\n", strings.Repeat("c", 129), "a=b=c;;d;e=f", "IgnoreUnknown=maybe"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		id := config.SafeID(text)
		if err := utils.ValidateContainerID(id); err != nil || len(id) > 128 || config.SafeID(id) != id {
			t.Errorf("SafeID gave %q: %v", id, err)
		}
		var known struct{ IgnoreUnknown types.UnmarshallableBool }
		if err := types.LoadArgs(config.Args(text).For(true), &known); err != nil {
			t.Error(err)
		}
	})
}

func TestRequestGathersAddressesFromEveryConvention(t *testing.T) {
	n := parse(t, `"runtimeConfig": {"ips": ["10.0.0.6/24", "10.0.0.5"], "PortMappings": [{"HostPort": 1, "ContainerPort": 2}]},
		"args": {"cni": {"ips": ["fd00::7"]}}`)
	req, err := n.Request("IP=10.0.0.5")
	wantPrinted(t, "[10.0.0.5 10.0.0.6 fd00::7] [1/tcp] <nil>", req.Addrs, req.Mappings, err)
}

func TestRequestRefusals(t *testing.T) {
	var many []string
	for i := range config.MaxPrefixes + 1 {
		many = append(many, fmt.Sprintf("fd00::%x", i+1))
	}
	for _, c := range []struct{ members, args, field, advice string }{
		{"", "IP=db", "CNI_ARGS IP", "write it like"},
		{"", "IP=" + strings.Join(many, ","), "CNI_ARGS IP", "limit of 256"},
		{`"runtimeConfig": {"ips": ["db"]}`, "", "runtimeConfig.ips", "write it like"},
		{`"args": {"cni": {"ips": "10.0.0.5"}}`, "", "args.cni.ips", "want a list"},
		{`"runtimeConfig": {"portMappings": [{"hostPort": 70000}]}`, "", "runtimeConfig.portMappings[0].hostPort", "1 to 65535"},
	} {
		_, err := parse(t, c.members).Request(config.Args(c.args))
		wantRefusal(t, err, cnierr.Config, c.field+": ", c.advice)
	}
}
