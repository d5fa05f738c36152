package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

const policySpares = "/var/lib/nomad-bridge-cni/policies"

// damagedHost has a bridge and a ptp network under a policy by which only api reaches db, and db reaches nobody.
type damagedHost struct {
	*lab.Host
	// stale is the bridge network as a Nomad has it that was started before the policy came.
	stale, apps, routed *lab.Network
	db, api, web, late  *lab.Container
}

// damagePolicy returns that policy, which admits these jobs.
func damagePolicy(jobs ...string) string {
	return strings.Replace(dbPolicy(jobs...), `"ingress"`, `"egress": [], "ingress"`, 1)
}

func newDamagedHost(h *lab.Host) *damagedHost {
	h.Connect()
	h.WritePolicy(damagePolicy("api"))
	d := &damagedHost{Host: h, late: h.Container("late").As("prod/late")}
	d.stale = h.Network("apps", dualStack, `"builtin": true`)
	d.apps = h.Network("apps", dualStack, `"builtin": true`, lab.PolicyKey)
	d.routed = h.Network("routed", lab.PolicyKey, delegates(`{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.3.0.0/24",
		"routes": [{"dst": "0.0.0.0/0"}]}}`, portmap))
	d.db = d.apps.Add(h.Container("db").As("prod/db"))
	d.web = d.apps.Add(h.Container("web").As("prod/web"))
	d.api = d.routed.Add(h.Container("api").As("prod/api"))
	return d
}

// forbidden returns the paths that must be closed at all times.
func (d *damagedHost) forbidden() *paths {
	p := &paths{h: d.Host}
	return p.closed(d.web.Netns, d.db.IP(), lab.Port).closed(d.web.Netns, d.db.IP6(), lab.Port).
		closed(d.db.Netns, d.api.IP(), lab.Port).closed(d.db.Netns, d.web.IP(), lab.Port)
}

// holds expects the policy to forbid and to allow what it says.
func (d *damagedHost) holds() {
	d.T.Helper()
	d.forbidden().open(d.api.Netns, d.db.IP(), lab.Port, "db").open(d.web.Netns, d.api.IP(), lab.Port, "api").try()
}

// restore undoes all damage, as a restart of Nomad would.
func (d *damagedHost) restore() {
	d.WritePolicy(damagePolicy("api"))
	d.apps.Check(d.db)
	d.apps.Check(d.web)
	d.routed.Check(d.api)
}

// The ways to damage the file $f. The last leaves its first line and its length alone.
var fileDamages = [][2]string{
	{"deleted", `rm $f`},
	{"emptied", `: >$f`},
	{"cut short", `truncate -s -20 $f`},
	{"filled with rubbish", `head -c 3000 /dev/urandom >$f`},
	{"garbled", `sed -i '2,$ s/db/xx/g; 1 s/^\({"version":1,"[nc]\)/#\1/' $f`},
}

func TestNoDamagedFileOpensThePolicy(t *testing.T) {
	const run = lab.StateDir
	lab.Both(t, func(h *lab.Host) {
		d := newDamagedHost(h)
		for i, files := range []string{
			run + "/attachments/*",
			run + "/networks/* " + run + "/attachments/*",
			run + "/policies/*",
			run + "/policies/* " + policySpares + "/*",
			run + "/digest",
			lab.PolicyFile + " " + run + "/policies/*",
		} {
			for j, damage := range fileDamages {
				// Each backend takes every other case. A garbled policy file would be a valid edit.
				isOurs := (i+j)%2 == 0 == (h.Firewall == lab.NFTables)
				if !isOurs || (damage[0] == "garbled" && strings.Contains(files, lab.PolicyFile)) {
					continue
				}
				h.T.Logf("%s: %s", damage[0], files)
				spoil := fmt.Sprintf(`for f in %s; do [ ! -e $f ] || { %s; }; done`, files, damage[1])
				h.Sh(spoil)
				d.stale.Add(d.late)
				d.forbidden().closed(d.late.Netns, d.db.IP(), lab.Port).try()
				d.stale.Del(d.late)
				h.Sh(spoil)
				flush(h)
				tryOperate(h, "repair") // It reports a damaged record.
				d.holds()
				d.restore()
			}
		}
		healthy(h)
	})
}

func TestALostLedgerEndsNoPolicy(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		d := newDamagedHost(h)
		// This job's name does not fit into an alias, so it is closed while it has no record.
		long := d.apps.Add(h.Container("long").As("prod/" + strings.Repeat("x", 200)))

		h.WritePolicy("{")
		h.Sh("rm -r " + lab.StateDir)
		flush(h)
		d.stale.Add(d.late)
		d.forbidden().closed(d.late.Netns, d.db.IP(), lab.Port).closed(long.Netns, d.web.IP(), lab.Port).
			open(d.web.Netns, lab.FarV4, lab.Port, "far").open(d.api.Netns, d.db.IP(), lab.Port, "db").try()
		d.stale.Del(d.late)

		// A CHECK that names no job does not make an outsider of db.
		d.db.Args = nil
		d.apps.Check(d.db)
		d.db.As("prod/db")
		d.holds()
		d.apps.Check(long)
		long.Reaches(d.web.IP(), lab.Port, "web")
		d.apps.Del(long)

		// With no copy of the policy left, all is closed until the operator's file is sound again.
		h.Sh("rm -r " + lab.StateDir + " " + policySpares)
		flush(h)
		d.forbidden().try()
		operate(h, "repair")
		d.forbidden().closed(d.api.Netns, d.db.IP(), lab.Port).try()
		h.WritePolicy(damagePolicy("api"))
		operate(h, "repair")
		d.holds()

		// The operator can still end it, and that outlasts the next loss.
		h.Network("apps", dualStack, `"builtin": true`)
		operate(h, "policy", "apply")
		h.Sh("rm -r " + lab.StateDir)
		d.apps.Add(d.late).Reaches(d.db.IP(), lab.Port, "db")
		d.web.Reaches(d.db.IP(), lab.Port, "db")
	})
}

func TestAFlushIsMendedWithoutAWrite(t *testing.T) {
	const run, disk = lab.StateDir, "/var/lib/nomad-bridge-cni"
	lab.Both(t, func(h *lab.Host) {
		for _, dir := range []string{run, disk} {
			h.Sh("mkdir -p " + dir + "; mount -t tmpfs -o size=1m,mode=700 tmpfs " + dir)
		}
		d := newDamagedHost(h)
		// The digest goes first, or a repair would make room by deleting it.
		fill := func(dir string) string {
			return "rm -f " + run + "/digest; ! cat /dev/zero >>" + dir + "/fill 2>/dev/null"
		}
		for _, fault := range []struct {
			begin, end string
			stores     bool
		}{
			{fill(run), "rm " + run + "/fill", false},
			{"mount -o remount,ro " + run, "mount -o remount,rw " + run, false},
			{fill(disk), "rm " + disk + "/fill", true},
			{"mount -o remount,ro " + disk, "mount -o remount,rw " + disk, true},
		} {
			h.T.Log(fault.begin)
			h.Sh(fault.begin)
			h.WritePolicy(damagePolicy("api", "late"))
			flush(h)
			equal(h, "repair has stored the new text", tryOperate(h, "repair").status == 0, fault.stores)
			d.holds()
			h.Sh(fault.end)
			applyPolicy(h, damagePolicy("api"))
		}

		// The agent mends each of many flushes, though it backs off, and takes the new text once it can.
		agent := h.StartAgent()
		reaches := func(c *lab.Container) {
			h.T.Helper()
			h.Eventually(func() error { return c.Reach(d.db.IP(), lab.Port, "db") })
		}
		mended := func() error {
			_, err := h.Try("nft list tables | grep -q " + policyTables)
			return err
		}
		h.Eventually(func() error {
			flush(h)
			h.Eventually(mended)
			if !strings.Contains(agent.Log(), backOffLine) {
				return errors.New("the agent has not backed off")
			}
			return nil
		})
		operate(h, "repair") // The agent then has no more to write, which would make room.
		h.Sh(fill(run))
		h.WritePolicy(damagePolicy("api", "web"))
		flush(h)
		h.Eventually(mended)
		reaches(d.api)
		d.holds()
		h.Sh("rm " + run + "/fill")
		reaches(d.web)
	})
}
