package integration

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestUpgradeFromReleaseUnderTraffic(t *testing.T) { lab.EachRelease(t, upgradeUnderTraffic) }

func upgradeUnderTraffic(t *testing.T, release lab.Release) {
	lab.Each(t, func(h *lab.Host) {
		u := newUpgradedHost(h, release)
		adopted := u.add(u.nomad, "adopted") // by the stock plugins
		installReleasedDropIn(h)
		u.nomad.Check(adopted.Container)
		staying, leaving := append(u.addToEach("staying"), adopted), u.addToEach("leaving")
		all := slices.Concat(staying, leaving)
		u.probe(all)
		listed := u.list()
		stop := u.keepBusy(staying)

		h.Upgrade()
		u.repairSpares(containersOf(all)...)
		u.lists(all)
		equal(h, "list after the upgrade", fmt.Sprint(u.list()), fmt.Sprint(listed))
		u.check(all)
		added := u.addToEach("added")
		u.nothingToRepair("after the first calls")
		u.probe(slices.Concat(leaving, added))
		u.remove(leaving)
		running := slices.Concat(staying, added)
		u.lists(running)
		stop()

		// Only traffic that needs no rule can outlast a flush.
		stop = u.keepBusyFromHost(running)
		flush(h)
		h.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
		h.Misses(localhost, staying[0].port)
		if len(u.repair()) == 0 {
			h.T.Error("repair reports no change after a flush")
		}
		stop()
		u.nothingToRepair("after repair")
		u.probe(running)
		u.check(running)

		stop = u.keepBusy(added)
		u.remove(staying)
		stop()
		u.remove(added)
		u.lists(nil)
		u.nothingToRepair("after the last DEL")
		equal(h, "state left", h.Sh("find "+lab.StateDir+" -type f | grep -E '/(attachments|pending|hostlinks|locks)/' || :"), "")
		equal(h, "leases left", h.Sh("find "+leases+" /run/cni -type f ! -name lock ! -name 'last_reserved*'"), "")
		lacks(h, h.Sh("ip -o link"), ": veth", ": nbh-")
		lacks(h, h.Rules(), "CNI-DN-")
	})
}

func TestUpgradeFromReleaseUndoesKilledCalls(t *testing.T) {
	lab.EachRelease(t, upgradeAfterKilledCalls)
}

func upgradeAfterKilledCalls(t *testing.T, release lab.Release) {
	lab.Both(t, func(h *lab.Host) {
		h.Install(release)
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), portmap, `{"type": "tuning"}`))
		clean := h.Baseline(n)
		removed, added := n.Add(h.Container("removed", 8080)), h.Container("added", 8081)
		// Each call would undo the other if it were dead already, so one kill ends both.
		unshadow := h.Shadow("tuning", `[ $CNI_COMMAND != VERSION ] || { real; exit; }
			touch /run/lab/in-$CNI_COMMAND
			for i in $(seq 500); do [ -e /run/lab/in-ADD -a -e /run/lab/in-DEL ] && break; sleep 0.02; done; kill -9 $PPID`)
		var calls sync.WaitGroup
		calls.Go(func() { equal(h, "the DEL was killed", n.TryDel(removed) != nil, true) })
		calls.Go(func() { equal(h, "the ADD was killed", n.TryAdd(added) != nil, true) })
		calls.Wait()
		unshadow()

		h.Upgrade()
		u := &upgradedHost{Host: h}
		var owners []string
		for _, a := range u.list() {
			owners = append(owners, a.ContainerID+" "+a.Owner)
		}
		equal(h, "list", fmt.Sprint(owners), "[added pending removed pending]")
		u.repair()
		h.Must(withoutSharedRules(clean).Diff(withoutSharedRules(h.Snapshot())))
		bare(h, removed)
		bare(h, added)
	})
}

// withoutSharedRules leaves out the rules that name no container, since those differ between releases.
func withoutSharedRules(s lab.Snapshot) lab.Snapshot {
	isRule := regexp.MustCompile(`^(-A |\t|table |}|$)`)
	ofContainer := regexp.MustCompile(`CNI-DN-|10\.1\.0\.[1-9]`)
	return slices.DeleteFunc(s, func(line string) bool { return isRule.MatchString(line) && !ofContainer.MatchString(line) })
}

// The release attaches containers under a policy. What that allows must keep flowing, and
// what it forbids must stay closed, while the new binary takes the policy's tables over.
func TestUpgradeFromReleaseUnderAPolicy(t *testing.T) {
	const policy = `{"version": 1, "isolateNamespaces": true, "rules": [
		{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}]}], "egress": []}]}`
	lab.Both(t, func(h *lab.Host) {
		h.InstallRelease()
		h.Connect()
		h.WritePolicy(policy)
		n := h.Network("apps", dualStack, lab.PolicyKey)
		db := n.Add(h.Container("db", 5432).As("prod/db"))
		api := n.Add(h.Container("api", 8080).As("prod/api"))
		web := n.Add(h.Container("web").As("prod/web"))
		build := n.Add(h.Container("build").As("ci/build"))
		u := &upgradedHost{Host: h}
		stop := u.repeat(map[string]func() error{
			"api's connection to db": u.establish(api.Netns, db.IP(), unmappedPort, workload{Container: db}, unmappedPort),
			"api to db": func() error {
				return errors.Join(api.Reach(db.IP(), lab.Port, "db"), api.Reach(db.IP6(), lab.Port, "db"))
			},
			"api to db's mapped port":  func() error { return api.Reach(lab.HostV4, 5432, "db") },
			"the LAN to api":           func() error { return h.LAN.Reach(lab.HostV4, 8080, "api") },
			"web to db":                func() error { return web.Miss(db.IP(), lab.Port) },
			"web to db over IPv6":      func() error { return web.Miss(db.IP6(), lab.Port) },
			"the LAN to db":            func() error { return h.LAN.Miss(lab.HostV4, 5432) },
			"another namespace to api": func() error { return build.Miss(api.IP(), lab.Port) },
			"db to the outside":        func() error { return db.Miss(lab.FarV4, lab.Port) },
		})

		// Without its file, the policy can only come from what the release has stored.
		h.Must(os.Remove(lab.PolicyFile))
		h.Upgrade()
		lacks(h, string(h.RunInstalled("repair", "--dry-run")), "policy set elements")
		u.repairSpares(db, api, web, build)
		newAPI := n.Add(h.Container("new-api").As("prod/api"))
		newDB := n.Add(h.Container("new-db").As("prod/db"))
		p := &paths{h: h}
		p.open(newAPI.Netns, db.IP(), lab.Port, "db").open(api.Netns, newDB.IP(), lab.Port, "new-db")
		p.closed(web.Netns, newDB.IP(), lab.Port).closed(build.Netns, newAPI.IP(), lab.Port).try()
		h.WritePolicy(policy)
		n.Check(db)
		u.nothingToRepair("after the first calls")
		stop()

		// The release's containers follow a policy that the new binary applies.
		h.WritePolicy(strings.Replace(policy, `"job": "api"`, `"job": "web"`, 1))
		h.RunInstalled("policy", "apply")
		p.open(web.Netns, db.IP(), lab.Port, "db").closed(api.Netns, db.IP(), lab.Port).try()
		n.Del(db, api, web, build, newAPI, newDB)
		u.nothingToRepair("after the last DEL")
	})
}

// Behind a plugin that we do not know, the first release kept allowFrom only in the records
// of containers with mapped ports. Here the newest has none.
func TestUpgradeFromReleaseKeepsAllowFromBehindAnUnknownPlugin(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Install(lab.FirstRelease)
		routingLAN(h)
		// Like an overlay network's plugin, it hands over to bridge with settings of its own.
		h.Shadow("overlay", `printf %s '`+bridge("cni0", "10.9.0.0/24", `"cniVersion": "1.0.0", "name": "apps"`)+`' | `+lab.InstallDir+`/bridge`)
		n := h.Network("apps", `"allowFrom": ["198.51.100.0/24"]`, delegates(`{"type": "overlay"}`, portmap))
		c := n.Add(h.Container("web", 8080))
		n.Add(h.Container("batch"))
		limited := func() {
			h.T.Helper()
			h.Reaches(lab.HostV4, 8080, c.Name)
			h.LAN.Misses(lab.HostV4, 8080)
		}
		limited()
		h.Upgrade()
		h.RunInstalled("repair")
		limited()
	})
}

func TestUpgradeClosesRunningContainersAtTheNextAdd(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.InstallRelease()
		h.Connect()
		routeFromLAN(h)
		h.Sh("iptables -P FORWARD DROP; iptables -A FORWARD -s " + lab.FarV4 + " -j DROP")
		installReleasedDropIn(h)
		networks := []*lab.Network{h.Network("apps"), h.Conflist(nomadBridge)}
		var old []*lab.Container
		for i, n := range networks {
			c := n.Add(h.Container(fmt.Sprint("old", i), 8080+i))
			all(h, reach(h.LAN, c.IP(), lab.Port, c.Name), reach(h.Far, lab.HostV4, 8080+i, c.Name))
			old = append(old, c)
		}

		h.Upgrade()
		for i, n := range networks {
			n.Add(h.Container(fmt.Sprint("new", i)))
			all(h, miss(h.LAN, old[i].IP(), lab.Port), miss(h.Far, lab.HostV4, 8080+i), reach(h.LAN, lab.HostV4, 8080+i, old[i].Name))
		}
	})
}
