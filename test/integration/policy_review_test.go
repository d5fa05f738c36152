package integration

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// The review ends the connections that a new policy forbids. It runs after the host lock, when the
// rules already look right, so only a note in the ledger says that it is still due.
func TestNextCallFinishesTheReviewOfAKilledOne(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(dbPolicy("api", "old"))
		n := h.Network("apps", lab.PolicyKey, lab.DebugKeys, `"lockTimeout": "5s"`)
		db := n.Add(h.Container("db").As("prod/db"))
		api := n.Add(h.Container("api").As("prod/api"))
		old := n.Add(h.Container("old").As("prod/old"))
		allowed, allowedEnd := link(h, lab.TCP, api, db, 7000)
		forbidden, forbiddenEnd := link(h, lab.TCP, old, db, 7001)
		notes := func() int {
			entries, err := os.ReadDir(lab.StateDir + "/tasks")
			h.Must(err)
			return len(entries)
		}

		h.WritePolicy(dbPolicy("api"))
		kill := stoppedAtConntrackDump(h, "policy", "apply")
		old.Misses(db.IP(), lab.Port)
		h.TakesFastPath("an ADD beside the review", func() { n.Add(h.Container("beside").As("prod/web")) })
		kill()
		equal(h, "notes of work that is due", notes(), 1)
		equal(h, "the forbidden connection outlasts the kill", passes(forbidden, forbiddenEnd, true), true)

		h.ComparesEverything("the next ADD", func() { n.Add(h.Container("next").As("prod/web")) })
		equal(h, "the forbidden connection goes on", passes(forbidden, forbiddenEnd, false), false)
		equal(h, "the allowed connection goes on", passes(allowed, allowedEnd, true), true)
		equal(h, "notes that are left", notes(), 0)
		h.TakesFastPath("the ADD after that", func() { n.Add(h.Container("later").As("prod/web")) })
	})
}

// The next owner of the address would be let into the connections that are still tracked.
func TestAddressStaysTakenUntilItsConnectionsAreDeleted(t *testing.T) {
	for name, conflistOfDel := range map[string]string{"same name": "apps", "renamed network": "renamed"} {
		scenario(t, name, func(h *lab.Host) {
			h.WritePolicy(dbPolicy("api"))
			n := h.Network("apps", lab.PolicyKey)
			db, api := n.Add(h.Container("db").As("prod/db")), n.Add(h.Container("api").As("prod/api"))
			link(h, lab.TCP, api, db, 7000)
			h.Reaches(db.IP(), lab.Port, "db")
			h.Must(os.Remove(n.File))
			n = h.Network(conflistOfDel, lab.PolicyKey)

			// db is the last container, after which nothing uses the network's first name.
			for _, c := range []*lab.Container{api, db} {
				contains(h, fmt.Sprint(withoutConntrackDumps(func() error { return n.TryDel(c) })), "list conntrack entries")
				bare(h, c)
				contains(h, h.Sh("conntrack -L"), "src="+c.IP())
				contains(h, h.Sh("ls "+leases+"apps"), c.IP())

				n.Del(c)
				lacks(h, h.Sh("conntrack -L; ls "+leases+"apps"), c.IP())
			}
		})
	}
}

// withoutConntrackDumps runs call on a thread whose children get ENOMEM when they ask for the whole
// connection table.
func withoutConntrackDumps(call func() error) error {
	return filteringConntrackDumps(unix.SECCOMP_RET_ERRNO|uint32(unix.ENOMEM), 0, func(int) error { return call() })
}

// stoppedAtConntrackDump starts an operator's command, and returns once that has asked for the whole
// connection table. It gets no answer until it is killed.
func stoppedAtConntrackDump(h *lab.Host, args ...string) (kill func()) {
	h.T.Helper()
	cmd := operatorCmd(h, args...)
	var requests int
	h.Must(filteringConntrackDumps(unix.SECCOMP_RET_USER_NOTIF, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, func(listener int) error {
		requests = listener
		return cmd.Start()
	}))
	for {
		request := nextRequest(h, requests)
		if request.netlinkType(h) == unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET {
			break
		}
		answer := seccompAnswer{id: request.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		// A signal may have interrupted the call, which then comes again.
		if err := ioctl(requests, unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&answer)); !errors.Is(err, unix.ENOENT) {
			h.Must(err)
		}
	}
	return func() {
		h.Must(cmd.Process.Kill())
		contains(h, fmt.Sprint(cmd.Wait()), "killed")
		h.Must(unix.Close(requests))
	}
}

// seccompRequest and seccompAnswer are the kernel's seccomp_notif and seccomp_notif_resp.
type (
	seccompRequest struct {
		id  uint64
		pid uint32
		_   [20]byte
		// args are those of the system call.
		args [6]uint64
	}
	seccompAnswer struct {
		id    uint64
		_     [12]byte
		flags uint32
	}
)

// nextRequest waits until seccomp has stopped a system call.
func nextRequest(h *lab.Host, listener int) (request seccompRequest) {
	h.T.Helper()
	h.Eventually(func() error {
		polled := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, err := unix.Poll(polled, 0); polled[0].Revents&unix.POLLIN == 0 {
			return errors.Join(errors.New("the command has not asked for the connections"), err)
		}
		return ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&request))
	})
	return request
}

// netlinkType returns that of the message which a stopped sendto is to send.
func (r seccompRequest) netlinkType(h *lab.Host) uint16 {
	h.T.Helper()
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", r.pid))
	h.Must(err)
	defer memory.Close()
	var header unix.NlMsghdr
	h.Must(binary.Read(io.NewSectionReader(memory, int64(r.args[1]), unix.NLMSG_HDRLEN), binary.NativeEndian, &header))
	return header.Type
}

func ioctl(fd int, request uintptr, argument unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(argument)); errno != 0 {
		return errno
	}
	return nil
}

// filteringConntrackDumps runs call on a thread for whose children seccomp takes an action on that
// request. It knows it only by its length, which the question for nftables' generation shares. call
// gets the listener, if the flags ask for one.
func filteringConntrackDumps(action uint32, flags uintptr, call func(listener int) error) error {
	const (
		load, skipUnless, answer   = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		numberOffset, lengthOffset = 0, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: numberOffset}, {Code: skipUnless, K: unix.SYS_SENDTO, Jf: 3},
		{Code: load, K: lengthOffset}, {Code: skipUnless, K: unix.NLMSG_HDRLEN + nl.SizeofNfgenmsg, Jf: 1},
		{Code: answer, K: action},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the filter ends with the thread
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
		if errno != 0 {
			done <- errno
			return
		}
		done <- call(int(listener))
	}()
	return <-done
}
