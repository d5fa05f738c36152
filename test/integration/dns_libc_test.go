package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

const lookUpVariable = "LAB_LOOK_UP"

// TestLookUpWithGo is no test by itself, but the twin of testdata/lookup.c that TestResolverWithRealClients runs.
func TestLookUpWithGo(*testing.T) {
	name := os.Getenv(lookUpVariable)
	if name == "" {
		return
	}
	addrs, err := (&net.Resolver{PreferGo: true}).LookupHost(context.Background(), name)
	if fault, ok := errors.AsType[*net.DNSError](err); ok && fault.IsNotFound {
		addrs = []string{"no such name"}
	} else if err != nil {
		addrs = []string{err.Error()}
	}
	fmt.Println(strings.Join(addrs, "\n"))
	os.Exit(0)
}

func TestResolverWithRealClients(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(host *lab.Host) {
		host.Connect()
		host.WriteResolvConf("nameserver 127.0.0.53\nsearch corp.example\n")
		host.ServeDNS("127.0.0.53:53", append(manyAddrs("big.example.com.", 40),
			"www.example.com. 60 CNAME cdn.example.com.", "cdn.example.com. 60 A 198.51.100.7", "cdn.example.com. 60 AAAA 2001:db8:2::7",
			"wiki.corp.example. 60 A 198.51.100.8", "api.corp.example. 60 AAAA 2001:db8:2::9")...)
		n := host.Network("apps", dualStack, `"builtin": true`, `"services": {}`)
		h := startServedHost(host)
		c := n.Add(h.Container("web").As("prod/web"))
		h.restartWithNames(serviceAt("api", withPort(lab.FarV4, lab.Port)), serviceAt("both", withPort(lab.FarV4, lab.Port), withPort(lab.FarV6, lab.Port)))

		// Nomad makes the task's file of the result.
		h.Write("/run/lab/task.conf", fmt.Sprintf("nameserver %s\nsearch %s\n", c.Result.DNS.Nameservers[0], strings.Join(c.Result.DNS.Search, " ")), 0o644)
		h.Sh("gcc -o /run/lab/bin/glibc testdata/lookup.c; musl-gcc -static -o /run/lab/bin/musl testdata/lookup.c")
		self, err := os.Executable()
		h.Must(err)
		h.Write("/run/lab/bin/go-lookup", "#!/bin/sh\n"+lookUpVariable+`="$1" exec `+self+" -test.run=^TestLookUpWithGo\n", 0o755)
		lookUp := func(program, name string) []string {
			out := c.Sh(`unshare -m sh -ec 'mount --bind /run/lab/task.conf /etc/resolv.conf; exec "$@"' sh ` + program + " " + name)
			return slices.Sorted(slices.Values(strings.Split(strings.TrimSpace(out), "\n")))
		}

		both := h.list.Select("both").Services[0].Addrs
		for _, program := range []string{"glibc", "musl", "go-lookup"} {
			for name, want := range map[string]string{
				// The lack of an IPv6 address must not lead on to the host's search domain.
				"api":                    h.addr("api"),
				"API.Prod.service.nomad": h.addr("api"),
				"both":                   both[0].String() + " " + both[1].String(),
				"wiki":                   "198.51.100.8",
				"www.example.com":        "198.51.100.7 2001:db8:2::7",
				"nobody":                 "no such name",
				"api.test.service.nomad": "no such name",
			} {
				equal(host, program+" finds for "+name, strings.Join(lookUp(program, name), " "), want)
			}
		}
		// These go on over TCP, which musl has only since 1.2.4.
		for _, program := range []string{"glibc", "go-lookup"} {
			equal(host, "addresses that "+program+" finds", len(lookUp(program, "big.example.com")), 40)
		}
	})
}
