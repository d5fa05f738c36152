package integration

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const policyTables = "nomad_cni_policy_"

func TestPolicyRefusals(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		n, c := h.Network("apps", lab.PolicyKey, `"builtin": true`), h.Container("web").As("prod/web")
		untouched := h.Snapshot()
		h.Refused(n.TryAdd(c), codeConfig, lab.PolicyFile, "no such file")
		h.WritePolicy("{\"version\": 1,\n  \"isolateNamespace\": true}")
		h.Refused(n.TryAdd(c), codeConfig, lab.PolicyFile, "line 2, column 3", `did you mean "isolateNamespaces"?`)
		tryOperate(h, "policy", "check", lab.PolicyFile).exits(2, lab.PolicyFile+`:2:3: unknown key "isolateNamespace"`)
		tryOperate(h, "policy", "apply").exits(2, "line 2, column 3")
		tryOperate(h, "init").exits(1, "line 2, column 3")
		equal(h, "the line", examine(h).has("error", "policy-invalid", "every ADD is refused").Line, 2)
		h.Sh("rm " + lab.PolicyFile + "; mkfifo " + lab.PolicyFile)
		h.Refused(n.TryAdd(c), codeConfig, "not a regular file")

		h.WritePolicy(`{"version": 1}`)
		h.Refused(n.TryAdd(h.Container("nameless")), codeConfig, "NOMAD_NAMESPACE", `"unidentified": "allow"`)
		forger := h.Container("forger").As("dev/web")
		forger.Args = append([][2]string{{"X", "1;NOMAD_NAMESPACE=prod"}}, forger.Args...)
		h.Refused(n.TryAdd(forger), codeEnvironment, "NOMAD_NAMESPACE is given twice")
		for phrase, keys := range map[string][]string{
			"does not pass the host's firewall": {lab.PolicyKey, delegates(`{"type": "macvlan", ` + lanIPAM4 + `}`)},
			`"isGateway": true`:                 {lab.PolicyKey, delegates(`{"type": "bridge", ` + lanIPAM4 + `}`)},
			"not an absolute path":              {`"policyFile": "policy.json"`},
		} {
			h.Refused(h.Network("other", keys...).TryAdd(c), codeConfig, "policyFile", phrase)
		}
		h.Unchanged(untouched)

		h.Sh("ip link add br7 type bridge; ip link add wire0 type veth peer name wire1; ip link set wire0 master br7")
		h.Refused(h.Network("other", lab.PolicyKey, delegates(bridge("br7", "10.7.0.0/24"))).TryAdd(c), codeConfig, "wire0", "cut off")

		// As on a kernel that has not loaded the module.
		h.Sh("mount -t tmpfs tmpfs /sys/module; mount -t tmpfs tmpfs /proc/sys/net; mkdir /proc/sys/net/ipv4; echo 1 >/proc/sys/net/ipv4/ip_forward")
		h.Refused(n.TryAdd(c), codeHost, "br_netfilter")
		bare(h, c)
		h.Sh("umount /sys/module /proc/sys/net")
		lacks(h, h.Rules(), policyTables)

		half := func(name, first, last string, keys ...string) *lab.Network {
			return h.Network(name, append(keys, `"builtin": true`, delegates(`{"type": "bridge", "bridge": "br8", "isGateway": true,
				"ipam": {"type": "host-local", "subnet": "10.8.0.0/24", "rangeStart": "`+first+`", "rangeEnd": "`+last+`"}}`))...)
		}
		low, twin := half("low", "10.8.0.2", "10.8.0.9", lab.PolicyKey), h.Container("twin").As("dev/twin")
		c.Args = append(c.Args, [2]string{"MAC", "02:00:00:00:00:0a"})
		low.Add(low.Add(c))
		twin.Args = append(twin.Args, [2]string{"MAC", "02:00:00:00:00:0b"}, [2]string{"MAC", "02:00:00:00:00:0A"})
		h.Refused(low.TryAdd(twin), codeEnvironment, "MAC 02:00:00:00:00:0a belongs to")
		h.Refused(half("high", "10.8.0.10", "10.8.0.19").TryAdd(h.Container("beside")), codeConfig, "share a bridge", "policyFile")
		// Nor may a network that is under the policy already move to such a bridge.
		h.Refused(h.Network("low", lab.PolicyKey, delegates(bridge("br7", "10.7.0.0/24"))).TryAdd(h.Container("moved").As("prod/web")), codeConfig, "wire0", "cut off")
	})
}

// Nothing here may let outsider reach db, from the moment that the policy is on until it is
// switched off.
func TestPolicyOutlastsFaults(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		keys := []string{dualStack, `"builtin": true`}
		plain := h.Network("apps", keys...)
		db, api := plain.Add(h.Container("db").As("prod/db")), plain.Add(h.Container("api").As("prod/api"))
		outsider, nameless := plain.Add(h.Container("outsider").As("dev/web")), plain.Add(h.Container("nameless"))
		lacks(h, h.Rules()+stateFiles(h), "policies", policyTables)
		p := &paths{h: h}
		holds := func() {
			h.T.Helper()
			p.open(api.Netns, db.IP(), lab.Port, "db").open(api.Netns, db.IP6(), lab.Port, "db").closed(outsider.Netns, db.IP(), lab.Port).
				closed(outsider.Netns, db.IP6(), lab.Port).closed(outsider.Netns, api.IP(), lab.Port).open(outsider.Netns, lab.FarV4, lab.Port, "far").try()
		}
		good := strings.Replace(dbPolicy("api"), `"rules"`, `"isolateNamespaces": true, "rules"`, 1)

		// The operator switches it on, and the runtime still has the old conflist.
		n := h.Network("apps", append(keys, lab.PolicyKey)...)
		h.WritePolicy(good)
		examine(h).only("warning", "policy-pending", "is under none")
		contains(h, squeezed(operate(h, "policy", "apply", "--dry-run")), "loses dev/web/main prod/db/main any port")
		operate(h, "policy", "apply")
		late := plain.Add(h.Container("late").As("dev/late"))
		p.closed(late.Netns, api.IP(), lab.Port).open(nameless.Netns, api.IP(), lab.Port, "api").open(outsider.Netns, nameless.IP(), lab.Port, "nameless").
			closed(nameless.Netns, db.IP(), lab.Port)
		holds()
		examine(h).only("warning", "policy-unidentified", "container nameless")
		near, far := link(h, lab.TCP, nameless, api, 7000)
		n.Check(nameless.As("dev/old")) // as from a Nomad that has been upgraded
		equal(h, "a connection outlasts the news of who made it", passes(near, far, false), false)
		n.Del(late, nameless)
		healthy(h)

		h.WritePolicy(`{"version": 1,` + "\n\n" + `"rules": [}`)
		tryOperate(h, "policy", "apply").exits(2, "line 3", "nothing was changed")
		equal(h, "the line", examine(h).only("error", "policy-invalid", "last good policy stays").Line, 3)
		contains(h, operate(h, "list", "--prometheus"), `policy_file_valid{file="`+lab.PolicyFile+`"} 0`)
		p.closed(n.Add(late).Netns, db.IP(), lab.Port)
		h.Must(os.Remove(lab.PolicyFile))
		flush(h)
		h.Sh("echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables; ip link set nomad-cni0 type bridge nf_call_iptables 0")
		examine(h).has("error", "rules-missing", policyTables)
		operate(h, "repair")
		holds()

		// nft can load a saved copy, as it must for the rest of a saved ruleset. Damage is found.
		h.WritePolicy(good)
		name := strings.Fields(h.Sh("nft list tables bridge"))[2]
		h.Sh(`for family in inet bridge; do nft list table $family ` + name + ` >/run/lab/saved; nft delete table $family ` + name + `; nft -f /run/lab/saved; done`)
		p.closed(outsider.Netns, api.IP(), lab.Port).try()
		contains(h, operate(h, "repair"), "nftables rules for the policy") // nft's reading of them admits VLAN tags
		h.Sh("nft flush chain inet " + name + " forward_in; nft flush set bridge " + name + " sources_v4; nft add chain inet " + name + " extra")
		n.Del(late)
		holds()

		// With the ledger and its spares lost, running containers stay as they were, and CHECK takes them over.
		// So they do if another network of the realm, with no bridge and no IPv6, comes back first.
		h.Sh("rm -r " + lab.StateDir + " " + policySpares)
		routed := delegates(`{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.3.0.0/24"}}`)
		annex := h.Network("annex", lab.PolicyKey, routed)
		annex.Del(annex.Add(h.Container("first").As("dev/first")))
		p.open(api.Netns, db.IP6(), lab.Port, "db").closed(outsider.Netns, db.IP6(), lab.Port).closed(outsider.Netns, api.IP(), lab.Port).try()
		p.closed(n.Add(late).Netns, db.IP(), lab.Port).open(late.Netns, outsider.IP(), lab.Port, "outsider")
		holds()
		for _, c := range []*lab.Container{db, api, outsider} {
			n.Check(c)
		}
		holds()

		h.Network("annex", routed)
		operate(h, "policy", "apply")

		// Only the operator switches it off.
		n.Del(late)
		h.Network("apps", keys...).Add(late)
		holds()
		operate(h, "policy", "apply")
		outsider.Reaches(db.IP(), lab.Port, "db")
		lacks(h, h.Rules()+stateFiles(h)+h.Sh("find /var/lib; ip link"), ".policy", policyTables, "alias")
		contains(h, h.Sh("ip -d link show nomad-cni0"), "nf_call_iptables 0 nf_call_ip6tables 0")

		n = h.Network("apps", append(keys, lab.PolicyKey)...)
		operate(h, "init")
		contains(h, h.Rules(), policyTables)
		n.Del(db, api, outsider, late)
		operate(h, "reset")
		lacks(h, h.Rules()+stateFiles(h), ".policy", policyTables)
	})
}

// Nomad's own bridge has stock containers when the drop-in and its policy arrive.
func TestPolicyLeavesStockContainersAsTheyAre(t *testing.T) {
	onOneBackend(t, lab.IPTablesLegacy, func(h *lab.Host) {
		h.Connect()
		n := h.Conflist(nomadBridge)
		h.Must(os.Remove(n.File))
		old, leaving := n.Add(h.Container("old").As("dev/old")), n.Add(h.Container("leaving"))
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		installDropIn(h, lab.PolicyKey)
		web := n.Add(h.Container("web", 8080).As("prod/web"))
		p := &paths{h: h}
		p.open(old.Netns, web.IP(), lab.Port, "web").open(web.Netns, old.IP(), lab.Port, "old").open(old.Netns, leaving.IP(), lab.Port, "leaving").
			open(old.Netns, lab.FarV4, lab.Port, "far").open(h.LAN, lab.HostV4, 8080, "web").try()
		examine(h).has("warning", "policy-unidentified", old.IP(), leaving.IP())
		n.Del(leaving)
		lacks(h, h.Rules(), leaving.IP())

		n.Check(old) // as when Nomad starts again
		dropInSettings(h, `"policyFile": 7`)
		n.Check(web)
		p.closed(old.Netns, web.IP(), lab.Port).closed(web.Netns, old.IP(), lab.Port).open(old.Netns, lab.FarV4, lab.Port, "far").try()

		dropInSettings(h, lab.PolicyKey)
		operate(h, "drop-in", "remove", dropInDir)
		lacks(h, h.Rules(), policyTables)
		old.Reaches(web.IP(), lab.Port, "web")

		// Where the realm goes on without this network, its containers are as free, and lose no connection.
		installDropIn(h, lab.PolicyKey)
		n.Check(old)
		n.Check(web)
		apps := h.Network("apps", lab.PolicyKey)
		apps.Add(h.Container("stays").As("prod/stays"))
		p.closed(old.Netns, web.IP(), lab.Port).try()
		var listener net.Listener
		h.Must(h.Far.Do(func() (err error) {
			listener, err = new(net.ListenConfig).Listen(h.T.Context(), "tcp", ":7000")
			return err
		}))
		near, err := web.Dial(lab.TCP, lab.FarV4, 7000, 5*time.Second)
		h.Must(err)
		far, err := listener.Accept()
		h.Must(err)
		operate(h, "drop-in", "remove", dropInDir)
		equal(h, "a masqueraded connection goes on", passes(far, near, true), true)
		old.Reaches(web.IP(), lab.Port, "web")
	})
}
