package lab

import (
	"errors"
	"maps"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const notifySocket = "/run/lab/notify"

// notifications stands in for systemd at the other end of a service's NOTIFY_SOCKET.
type notifications struct {
	conn *net.UnixConn
	// states has the messages that are not about descriptors.
	states chan string
	// stored is the service's store of descriptors. It belongs to the reader until ended is closed.
	stored map[string]*os.File
	ended  chan struct{}
}

// listenAsSystemd makes cmd a service that inherits a store of descriptors.
func listenAsSystemd(cmd *exec.Cmd, stored map[string]*os.File) (*notifications, error) {
	_ = os.Remove(notifySocket)
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: notifySocket})
	if err != nil {
		return nil, err
	}
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+notifySocket)
	if len(stored) > 0 {
		names := slices.Sorted(maps.Keys(stored))
		for _, name := range names {
			cmd.ExtraFiles = append(cmd.ExtraFiles, stored[name])
		}
		cmd.Env = append(cmd.Env, "LISTEN_FDS="+strconv.Itoa(len(names)), "LISTEN_FDNAMES="+strings.Join(names, ":"))
		cmd.Args = append([]string{"sh", "-c", `LISTEN_PID=$$ exec "$@"`, "sh"}, cmd.Args...)
		cmd.Path = "/bin/sh"
	}
	n := &notifications{conn: conn, states: make(chan string, 64), stored: map[string]*os.File{}, ended: make(chan struct{})}
	maps.Copy(n.stored, stored)
	go n.read()
	return n, nil
}

func (n *notifications) read() {
	defer close(n.ended)
	message, control := make([]byte, 256), make([]byte, 256)
	for {
		size, controlSize, _, _, err := n.conn.ReadMsgUnix(message, control)
		if err != nil {
			return
		}
		state, name, _ := strings.Cut(string(message[:size]), "\nFDNAME=")
		switch state {
		case "FDSTORE=1":
			n.store(name, control[:controlSize])
		case "FDSTOREREMOVE=1":
			_ = n.stored[name].Close()
			delete(n.stored, name)
		default:
			select {
			case n.states <- state:
			default: // No test is listening.
			}
		}
	}
}

func (n *notifications) store(name string, control []byte) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			if n.stored[name] == nil {
				n.stored[name] = os.NewFile(uintptr(fd), name)
			} else {
				_ = unix.Close(fd)
			}
		}
	}
}

// takeStore stops listening, and returns the store, as systemd keeps it across a restart.
func (n *notifications) takeStore() map[string]*os.File {
	_ = n.conn.Close()
	<-n.ended
	stored := n.stored
	n.stored = nil
	return stored
}

// close stops listening and empties the store, as systemd does when a service is stopped.
func (n *notifications) close() (err error) {
	for _, file := range n.takeStore() {
		err = errors.Join(err, file.Close())
	}
	return err
}
