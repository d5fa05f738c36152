package hosts

import (
	"os"
	"os/exec"
	"strings"
	"syscall"

	"nomad-bridge-cni/test/lab"
)

const (
	busSocket = "/run/dbus/system_bus_socket"
	dualStack = `"subnets": ["172.26.80.0/20", "fd00:80::/64"]`
)

// firewalld is the daemon with its shipped settings, on a system bus of the sandbox's own.
type firewalld struct {
	*host
	daemon *exec.Cmd
}

// startFirewalld puts the uplink in a zone, and has the host serve on lab.Port, which no
// zone but trusted admits. The LAN gets routes to the containers.
//
// This release of firewalld flushes iptables as it reloads. On the nftables backend that
// takes only our accepts, which nothing needs under a policy of ACCEPT.
func (h *host) startFirewalld(uplinkZone string) *firewalld {
	h.T.Helper()
	h.Write("/run/dbus/system.conf", `<busconfig><type>system</type><auth>EXTERNAL</auth><listen>unix:path=`+busSocket+`</listen>
		<policy context="default"><allow user="root"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
		</busconfig>`, 0o644)
	h.Start(h.Command("dbus-daemon", "--nofork", "--config-file=/run/dbus/system.conf"))
	h.awaitSuccess("test", "-S", busSocket)
	h.run("firewall-offline-cmd", "--zone="+uplinkZone, "--add-interface="+lab.Uplink)
	f := &firewalld{host: h}
	f.start()
	h.Serve(lab.Port)
	h.LAN.Sh("ip route add 172.26.0.0/16 via " + lab.HostV4 + "; ip route add fd00:80::/64 via " + lab.HostV6)
	return f
}

func (f *firewalld) start() {
	f.T.Helper()
	f.daemon = f.Command("firewalld", "--nofork", "--nopid")
	f.Start(f.daemon)
	f.awaitSuccess("firewall-cmd", "--state")
}

func (f *firewalld) stop() {
	f.T.Helper()
	f.Must(f.daemon.Process.Signal(syscall.SIGTERM))
	_ = f.daemon.Wait() // the sandbox's reaper may have been first
}

func (f *firewalld) cmd(args string) string {
	f.T.Helper()
	return f.run(append([]string{"firewall-cmd"}, strings.Fields(args)...)...)
}

// reload also puts back the rules that the iptables backend loses.
func (f *firewalld) reload() {
	f.T.Helper()
	f.cmd("--reload")
	if f.Firewall != lab.NFTables {
		if out := f.operate("repair"); strings.Contains(out, "firewalld") {
			f.T.Errorf("a reload has cost a binding:\n%s", out)
		}
	}
}

// configuration returns both configurations' zones and the permanent policies.
func (f *firewalld) configuration() string {
	f.T.Helper()
	return f.cmd("--list-all-zones") + f.cmd("--permanent --list-all-zones") + f.cmd("--permanent --get-policies")
}

// withoutBus runs calls while the bus cannot be reached, and fails if they try to.
func (f *firewalld) withoutBus(calls func()) {
	f.T.Helper()
	f.Must(os.Rename(busSocket, busSocket+".away"))
	calls()
	if status, _ := os.ReadFile(lab.StateDir + "/firewalld.json"); strings.Contains(string(status), "retryAt") {
		f.T.Error("a call has tried to reach firewalld")
	}
	f.Must(os.Rename(busSocket+".away", busSocket))
}

func connectsOut(containers ...*lab.Container) {
	for _, c := range containers {
		c.Reaches(lab.FarV4, lab.Port, "far")
	}
}
