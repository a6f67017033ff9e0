// Forwards a local TCP port through WireGuard on wireguard-go's userspace stack, as wireproxy does.
// It is a rival in the proxy benchmark, and tunes nothing.
//
//	netstack-forwarder OWN_ADDRESS LOCAL REMOTE < settings
//
// The settings are in the form of WireGuard's control protocol.
package main

import (
	"io"
	"log"
	"net"
	"net/netip"
	"os"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/netstack"
)

const mtu = 1420

type stream interface {
	io.ReadWriteCloser
	CloseWrite() error
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: netstack-forwarder OWN_ADDRESS LOCAL REMOTE < settings")
	}
	own, remote := netip.MustParseAddr(os.Args[1]), netip.MustParseAddrPort(os.Args[3])
	link, stack, err := netstack.CreateNetTUN([]netip.Addr{own}, nil, mtu)
	check(err)
	tunnel := device.NewDevice(link, conn.NewDefaultBind(), device.NewLogger(device.LogLevelError, ""))
	check(tunnel.IpcSetOperation(os.Stdin))
	check(tunnel.Up())

	listener, err := net.Listen("tcp", os.Args[2])
	check(err)
	for {
		near, err := listener.Accept()
		check(err)
		go forward(near.(*net.TCPConn), stack, remote)
	}
}

func forward(near stream, stack *netstack.Net, remote netip.AddrPort) {
	defer near.Close()
	far, err := stack.DialTCPAddrPort(remote)
	if err != nil {
		log.Print(err)
		return
	}
	defer far.Close()
	sent := make(chan struct{})
	go func() {
		carry(near, far)
		close(sent)
	}()
	carry(far, near)
	<-sent
}

func carry(from, to stream) {
	io.Copy(to, from)
	to.CloseWrite()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
