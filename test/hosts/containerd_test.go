package hosts

import (
	"errors"
	"regexp"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// ctr has no flag for ports, so people write the mappings in portmap's entry.
const ctrConflist = `{"cniVersion": "1.0.0", "name": "ctr", "plugins": [
	{"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true,
	 "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}},
	{"type": "portmap", "runtimeConfig": {"portMappings": [
		{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}, {"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}}]}`

// ctr names the namespace by its task's process, and sends DEL with no namespace at all.
func TestCtrRunWithCNI(t *testing.T) {
	both(t, func(h *host) {
		h.Write("/run/lab/ctr.conflist", ctrConflist, 0o644)
		h.Write("/etc/cni/net.d/ctr.conflist", string(h.Conflist(h.operate("migrate", "/run/lab/ctr.conflist")).List.Bytes), 0o644)
		h.Start(h.Command("containerd", "--config", "/dev/null", "--log-level", "warn"))
		h.awaitSuccess("ctr", "version")
		h.Start(h.Command(append([]string{"ctr", "run", "--cni", "--rm", "--null-io", "--cpu-shares", "0", "--rootfs", rootfs, "web"}, idle...)...))
		var task []string
		h.await(func() error {
			tasks, err := h.try("ctr", "task", "list")
			if task = regexp.MustCompile(`web +(\d+) +RUNNING`).FindStringSubmatch(tasks); task == nil {
				return errors.Join(errors.New("the task does not run"), err)
			}
			return nil
		})
		web := h.serveIn("web", task[1])
		answers := func() {
			h.LAN.Reaches(lab.HostV4, 8080, "web")
			h.Reaches("127.0.0.1", 8080, "web")
			web.Reaches(lab.FarV4, lab.Port, "far")
			h.healthy()
		}
		answers()
		contains(h, h.operate("list"), "8080->80/tcp+udp", "alive")
		h.Sh("nft flush ruleset")
		h.LAN.Misses(lab.HostV4, 8080)
		h.operate("repair")
		answers()

		web.StopServing()
		h.run("ctr", "task", "kill", "--signal", "SIGKILL", "web")
		agent.AwaitNoContainer(h.Host)
	})
}
