package integration

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// fakeDocker stands in for a daemon at the moments that a real one cannot be held in.
// test/hosts has the real one.
type fakeDocker struct {
	h *lab.Host
	// netns has the path for each pause container's name.
	netns sync.Map
	made  int
	// busy makes it refuse to answer, and refused counts the times.
	busy    atomic.Bool
	refused atomic.Int32
}

const fakeDockerSocket = "/run/lab/docker.sock"

func startFakeDocker(h *lab.Host) *fakeDocker {
	d := &fakeDocker{h: h}
	listener, err := new(net.ListenConfig).Listen(h.T.Context(), "unix", fakeDockerSocket)
	h.Must(err)
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if d.busy.Load() {
				d.refused.Add(1)
				http.Error(w, "busy", http.StatusServiceUnavailable)
			} else if path, known := d.netns.Load(strings.Split(r.URL.Path, "/")[2]); known {
				fmt.Fprintf(w, `{"State": {"Running": true}, "NetworkSettings": {"SandboxKey": %q}}`, path)
			} else {
				http.Error(w, `{"message": "No such container"}`, http.StatusNotFound)
			}
		}))
	}()
	h.Sh("ln -s $(command -v sleep) /run/lab/dockerd")
	h.Start(h.Command("/run/lab/dockerd", "1000"))
	return d
}

// serveAtDefaultSocket lets CNI calls find the daemon, since they know no other path.
func (d *fakeDocker) serveAtDefaultSocket() {
	dir, err := filepath.EvalSymlinks("/var/run")
	d.h.Must(err)
	if dir != "/run" {
		d.h.T.Skip("/var/run does not lead to the sandbox's own /run")
	}
	d.h.Must(os.Symlink(fakeDockerSocket, "/run/docker.sock"))
}

// pause gives an allocation a new namespace, whose servers answer with its name.
func (d *fakeDocker) pause(c *lab.Container) *lab.Container {
	d.made++
	c.Netns = d.h.NewNetns(fmt.Sprintf("%012x", d.made))
	c.Serve(lab.Port)
	d.netns.Store("nomad_init_"+c.ID, c.File)
	return c
}

func TestReattach(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.LAN.Sh("ip route add 172.26.80.0/20 via " + lab.HostV4)
		h.Must(os.Setenv("DOCKER_HOST", "unix://"+fakeDockerSocket))
		d := startFakeDocker(h)
		network := func(keys string) *lab.Network {
			return h.Conflist(fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "apps", "plugins": [
				{"type": "nomad-bridge-cni", "capabilities": {"portMappings": true}, %s, %s, "builtin": %t},
				{"type": "tuning", "sysctl": {"net.core.somaxconn": "77"}}]}`, dualStack, keys, h.Firewall == lab.NFTables))
		}
		apps := network(`"ingress": "open"`)
		c := h.Container("placeholder", 8080)
		c.ID = "5f2e0c1a-0000-4000-8000-000000000001"
		apps.Add(d.pause(c))
		// Since that ADD, the runtime has been upgraded and given a stricter conflist.
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		apps = network(`"ingress": "published", ` + lab.PolicyKey)
		apps.Call("CHECK", c.As("prod/shop")).Must()
		stranger := apps.Add(h.Container("stranger").As("dev/test"))
		isBack := func() {
			h.T.Helper()
			answers(h, 8080, c)
			h.Reaches(c.IP(), lab.Port, c.Name)
			h.Reaches(c.IP6(), lab.Port, c.Name)
			contains(h, operate(h, "list"), "shop", "alive")
			equal(h, "the work of the plugin after ours", c.Sh("cat /proc/sys/net/core/somaxconn"), "77\n")
			h.Must(inOrder(h))
		}

		// While a process is in the old namespace, that keeps the address. Sockets alone do not.
		leave := h.Start(c.Command("sh", "-c", "touch /run/lab/entered; exec sleep 1000"))
		h.Eventually(func() error { _, err := os.Stat("/run/lab/entered"); return err })
		old := c.Netns
		old.Unmount()
		d.pause(c)
		tryOperate(h, "repair").exits(1, "may still be in use")
		answers(h, 8080, &lab.Container{Netns: old})
		leave()
		contains(h, operate(h, "repair"), "new, empty namespace")
		isBack()
		h.LAN.Misses(c.IP(), lab.Port) // although the runtime's conflist had it open
		stranger.Misses(c.IP(), lab.Port)

		// A try that fails, or is killed, loses nothing that the next one needs.
		c.Die()
		d.pause(c)
		tryOperate(h, "repair", "--docker-socket", "/run/lab/elsewhere").exits(1, "--docker-socket")
		contains(h, operate(h, "gc", "--docker-socket", "/run/lab/elsewhere"), "Nothing to remove")
		mend := h.Shadow("tuning", `[ $CNI_COMMAND != ADD ] || fail injected`)
		tryOperate(h, "repair").exits(1, "injected")
		h.Shadow("tuning", `kill -KILL $PPID`)
		tryOperate(h, "repair").exits(-1)
		mend()
		operate(h, "gc")
		operate(h, "repair")
		isBack()

		// A port that a later container has taken stays with that one.
		successor := apps.Add(h.Container("successor", 8080).As("prod/shop"))
		c.Die()
		d.pause(c)
		operate(h, "repair")
		answers(h, 8080, successor)
		lacks(h, operate(h, "history"), "from container successor")
		apps.Del(successor)
		isBack()

		// If the runtime makes the network anew after a failed try, its new address holds.
		c.Die()
		d.pause(c)
		mend = h.Shadow("tuning", `[ $CNI_COMMAND != ADD ] || fail injected`)
		tryOperate(h, "repair").exits(1, "injected")
		mend()
		apps.Del(c)
		apps.Add(c)
		contains(h, operate(h, "repair"), "Nothing to mend")
		isBack()

		// A daemon that fails is not waited for once for each allocation, as by an ADD in a full pool.
		twin := h.Container("twin")
		twin.ID = "5f2e0c1a-0000-4000-8000-000000000002"
		apps.Add(d.pause(twin).As("prod/shop")).Die()
		c.Die()
		d.busy.Store(true)
		contains(h, operate(h, "gc"), "Nothing to remove")
		equal(h, "questions to a daemon that fails", d.refused.Load(), 1)
		d.busy.Store(false)

		// Once Docker has removed the container, nothing is kept for it.
		d.netns.Clear()
		contains(h, operate(h, "gc"), c.ID)
		lacks(h, strings.Join(h.Snapshot(), "\n")+stateFiles(h), c.ID)
	})
}

func TestAddressOfAnAllocationThatDockerMayBringBack(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.Connect()
		h.Must(os.Setenv("DOCKER_HOST", "unix://"+fakeDockerSocket))
		d := startFakeDocker(h)
		d.serveAtDefaultSocket()
		apps := h.Network("apps")
		c, rival := h.Container("placeholder", 8080), h.Container("rival")
		c.ID = "5f2e0c1a-0000-4000-8000-000000000001"
		c.Args = [][2]string{{"IP", "172.26.80.50"}}
		rival.Args = c.Args
		apps.Add(d.pause(c))
		isKept := func() {
			h.T.Helper()
			h.Refused(apps.TryAdd(rival), codeAddressTaken, "172.26.80.50", "Docker")
			contains(h, operate(h, "gc"), "Nothing to remove")
			tryOperate(h, "reset").exits(1, "Docker", "nothing was changed")
		}

		// The address is kept while the daemon does not answer, and once it has made the new namespace.
		c.Die()
		d.busy.Store(true)
		isKept()
		d.busy.Store(false)
		d.pause(c)
		isKept()

		// The allocation itself may ask for it by name.
		contains(h, operate(h, "repair"), "new, empty namespace")
		h.Reaches("172.26.80.50", lab.Port, c.Name)
		answers(h, 8080, c)

		// It is free once Docker has removed the container.
		c.Die()
		d.netns.Clear()
		apps.Add(rival)
		h.Reaches("172.26.80.50", lab.Port, "rival")
	})
}
