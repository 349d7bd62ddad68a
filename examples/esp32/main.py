"""PWM nozzles on an ESP32. Copy this and receiver.py to the board, and fill in the settings."""

import _thread
import time

import network
from machine import PWM, Pin
from receiver import Receiver
from umqtt.simple import MQTTClient

WIFI = ("sprayer", "its password")
BROKER = {"server": "broker.local", "user": "machine", "password": "its password", "keepalive": 10}
CA_FILE = "ca.der"  # None for a broker without TLS
TOPIC = "edge/v1/sprayer-1/command"
VALVE_PINS = {"left-top": 25, "left-bottom": 26}
MASTER_PIN = 27  # the master switch connects this pin to ground
ALARM_PIN = 2
MAX_L_HA = 400
UNIFORM_DUTY = 0.6  # the machine's own rate at working speed

receiver = Receiver(MAX_L_HA)
lock = _thread.allocate_lock()
elapsed_ms = 0
previous_ticks = time.ticks_ms()


def get_time_ms():
    """Return the time since the start, without ticks_ms's wraparound. Hold `lock` to call it."""
    global elapsed_ms, previous_ticks
    ticks = time.ticks_ms()
    elapsed_ms += time.ticks_diff(ticks, previous_ticks)
    previous_ticks = ticks
    return elapsed_ms


def drive_valves():
    """Run on a separate thread, so that a blocked connection never delays the fallback."""
    valves = {name: PWM(Pin(pin), freq=10, duty_u16=0) for name, pin in VALVE_PINS.items()}
    master = Pin(MASTER_PIN, Pin.IN, Pin.PULL_UP)
    alarm = Pin(ALARM_PIN, Pin.OUT)
    while True:
        with lock:
            now_ms = get_time_ms()
            alarm.value(receiver.get_state(now_ms) in ("uniform", "closed"))
            for name, valve in valves.items():
                duty = 0 if master.value() else receiver.get_duty(name, now_ms, UNIFORM_DUTY)
                valve.duty_u16(int(65535 * duty))
        time.sleep_ms(2)


def handle_message(_topic, payload):
    with lock:
        receiver.handle_command(payload, get_time_ms())


def receive_commands():
    tls = None
    if CA_FILE:
        import ssl

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.load_verify_locations(cafile=CA_FILE)
    client = MQTTClient("esp32-" + wifi.config("mac").hex(), ssl=tls, **BROKER)
    client.set_callback(handle_message)
    try:
        client.connect()
        client.subscribe(TOPIC)
        while True:
            client.ping()
            for _ in range(1000):
                client.check_msg()
                time.sleep_ms(2)
    finally:
        client.sock.close()


wifi = network.WLAN(network.STA_IF)
wifi.active(True)
wifi.config(pm=wifi.PM_NONE)  # Wi-Fi sleep adds about 250 ms
wifi.connect(*WIFI)
_thread.start_new_thread(drive_valves, ())
while True:
    try:
        receive_commands()
    except Exception as error:
        print("broker:", error)
        time.sleep(1)
