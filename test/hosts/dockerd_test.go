package hosts

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"syscall"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// dockerSocket is Docker's default, in the sandbox's own /run.
const dockerSocket = "/run/docker.sock"

// dockerd is a Docker daemon that has one image, agent.PauseImage, which idles.
type dockerd struct {
	*host
	flags []string
	cmd   *exec.Cmd
}

// startDocker starts a daemon with further flags, and waits until it answers.
func (h *host) startDocker(flags ...string) *dockerd {
	h.T.Helper()
	d := &dockerd{host: h, flags: flags}
	d.start()
	entrypoint, err := json.Marshal(idle)
	h.Must(err)
	h.run("sh", "-ec", `tar -C "$0" -c . | docker import --change "ENTRYPOINT $1" - "$2"`, rootfs, string(entrypoint), agent.PauseImage)
	return d
}

func (d *dockerd) start() {
	d.T.Helper()
	d.cmd = d.Command(append([]string{"dockerd", "--host", "unix://" + dockerSocket, "--storage-driver", "vfs", "--log-level", "warn"}, d.flags...)...)
	d.Start(d.cmd)
	d.awaitSuccess("docker", "info")
}

// stop shuts the daemon down in good order, which stops its containers.
func (d *dockerd) stop() {
	d.T.Helper()
	d.Must(d.cmd.Process.Signal(syscall.SIGTERM))
	_ = d.cmd.Wait() // the sandbox's reaper may have been first
}

// container runs one with further flags for `docker run`. It answers with its name.
func (d *dockerd) container(name string, flags ...string) *lab.Netns {
	d.T.Helper()
	d.run(append(append([]string{"docker", "run", "--detach", "--name", name}, flags...), agent.PauseImage)...)
	return d.serveIn(name, d.inspect(name, "{{.State.Pid}}"))
}

// address returns that of a container on its only network.
func (d *dockerd) address(name string) string {
	d.T.Helper()
	return d.inspect(name, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}")
}

func (d *dockerd) inspect(name, format string) string {
	d.T.Helper()
	return d.run("docker", "inspect", "--format", format, name)
}

// publish returns the flags that map a host port to lab.Port, on TCP and UDP.
func publish(port int) []string {
	return []string{"-p", fmt.Sprintf("%d:%d/tcp", port, lab.Port), "-p", fmt.Sprintf("%d:%d/udp", port, lab.Port)}
}
